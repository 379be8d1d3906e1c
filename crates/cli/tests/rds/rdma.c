/* Operations of the client on the server's memory. */

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "cases.h"

#define WRITE RDS_RDMA_READWRITE
#define READ 0
#define NOTIFY RDS_RDMA_NOTIFY_ME
#define SILENT RDS_RDMA_SILENT

static _Alignas(4096) uint8_t memory[MIB + 8192];

/* The server opens a range and sends its cookie, which both sides return. */
static rds_rdma_cookie_t share(void *start, size_t len, uint64_t flags, bool by_message)
{
    rds_rdma_cookie_t cookie = 0;
    struct rds_get_mr_args args = {{ADDRESS(start), len}, ADDRESS(&cookie), flags};
    /* Linux registers only through a message, and only once it has been able to send. */
    if (client) {
        expect_text(sock, "hello");
        CHECK(send_to(sock, peer, "ready", 5, 0) == 5);
        cookie = receive(sock, (char[8]){0}, 8).cookie;
    } else {
        CHECK(send_to(sock, peer, "hello", 5, 0) == 5);
        expect_text(sock, "ready");
        if (by_message || !exact) {
            CHECK(send_with("map", RDS_CMSG_RDMA_MAP, &args, sizeof args) == 3);
        } else {
            CHECK(!setsockopt(sock, SOL_RDS, RDS_GET_MR, &args, sizeof args));
            CHECK(send_with("key", RDS_CMSG_RDMA_DEST, &cookie, sizeof cookie) == 3);
        }
    }
    CHECK(cookie && swap_number(cookie) == cookie);
    return cookie;
}

static int free_key(rds_rdma_cookie_t cookie)
{
    struct rds_free_mr_args args = {cookie, RDS_RDMA_INVALIDATE};
    return setsockopt(sock, SOL_RDS, RDS_FREE_MR, &args, sizeof args);
}

/* Local memory is named in two parts if it is long. The token is the offset. */
static void start(const char *text, uint64_t cookie, uint64_t offset, void *local, size_t len,
                  uint64_t flags)
{
    size_t first = len > 1000 ? 1000 : len;
    struct rds_iovec parts[] = {{ADDRESS(local), first}, {ADDRESS(local) + first, len - first}};
    struct rds_rdma_args args = {cookie, {offset, len}, ADDRESS(parts), 1 + (len > first),
                                 flags,  offset};
    CHECK(send_with(text, RDS_CMSG_RDMA_ARGS, &args, sizeof args) == (ssize_t)strlen(text));
}

static int outcome(uint64_t token)
{
    struct arrival got = receive(sock, NULL, 0);
    CHECK(got.is_notification && got.notification.user_token == token);
    return got.notification.status;
}

static void write_and_read(size_t skew, size_t len)
{
    memset(memory, 0, sizeof memory);
    rds_rdma_cookie_t cookie = share(memory + skew, len, 0, false);
    CHECK(cookie >> 32 == skew);
    if (client) {
        fill(memory, len - 8, 1);
        start("written", cookie, 8, memory, len - 8, WRITE | NOTIFY);
        CHECK(outcome(8) == RDS_RDMA_SUCCESS);
        meet();
        start("read", cookie, 0, memory + 3, len, READ | RDS_RDMA_FENCE | NOTIFY);
        CHECK(outcome(0) == RDS_RDMA_SUCCESS && holds(memory + 3, len, 2));
    } else {
        expect_text(sock, "written");
        CHECK(holds(memory + skew + 8, len - 8, 1) && !memory[skew + 7] && !memory[skew + len]);
        fill(memory + skew, len, 2);
        meet();
        expect_text(sock, "read");
        /* The message says that the memory is ours again. */
        memset(memory, 0, sizeof memory);
        CHECK(!free_key(cookie));
        FAILS(free_key(cookie), EINVAL);
    }
    meet();
}

CASE(transfers)
{
    write_and_read(0, 16);
    write_and_read(123, 10000);
    write_and_read(0, MIB);
}

/* The connection breaks and comes back, and the message of the failed operation never arrives. */
static void expect_refusal(rds_rdma_cookie_t cookie, uint64_t offset, uint64_t flags)
{
    if (client) {
        set_int(sock, SOL_RDS, RDS_RECVERR, 1);
        start("refused", cookie, offset, memory, 64, flags);
        CHECK(outcome(offset) == RDS_RDMA_REMOTE_ERROR);
        CHECK(send_to(sock, peer, "after", 5, 0) == 5);
    } else {
        expect_text(sock, "after");
    }
}

static void use_once_for(uint64_t verb)
{
    fill(memory, 5000, client);
    rds_rdma_cookie_t cookie = share(memory, 5000, RDS_RDMA_USE_ONCE, true);
    if (client) {
        start("", cookie, 0, memory, 5000, verb | RDS_RDMA_FENCE | NOTIFY);
        CHECK(outcome(0) == RDS_RDMA_SUCCESS);
    } else {
        expect_text(sock, "");
        FAILS(free_key(cookie), EINVAL);
    }
    CHECK(holds(memory, 5000, verb == WRITE));
    fill(memory, 5000, 10 + client);
    meet();
    /* Linux leaves the key alive until its pool is flushed. */
    if (exact)
        expect_refusal(cookie, 0, verb | NOTIFY);
    CHECK(holds(memory, 5000, 10 + client));
    meet();
}

CASE(use_once)
{
    use_once_for(WRITE);
    use_once_for(READ);
}

/* It asks for no notification: Linux holds a silent operation's back until later traffic. */
CASE(silent)
{
    enum { LEN = 6000, FLAG = 6008, ROUNDS = 20 };
    _Atomic uint64_t *flag = (_Atomic uint64_t *)(memory + FLAG);
    memset(memory, 0, sizeof memory);
    rds_rdma_cookie_t cookie = share(memory, FLAG + 8, RDS_RDMA_USE_ONCE, true);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        if (client) {
            fill(memory, LEN, round);
            *flag = round;
            start("", cookie, 0, memory, LEN, WRITE | SILENT);
            start("", cookie, FLAG, memory + FLAG, 8, WRITE | SILENT);
        } else {
            while (atomic_load_explicit(flag, memory_order_acquire) != round)
                sched_yield();
            CHECK(holds(memory, LEN, round));
        }
        meet();
    }
    if (client) {
        memset(memory, 0, LEN);
        start("", cookie, 0, memory, LEN, READ | SILENT);
        while (!holds(memory, LEN, ROUNDS))
            sched_yield();
        CHECK(send_to(sock, peer, "first", 5, 0) == 5);
    } else {
        expect_text(sock, "first");
        CHECK(!free_key(cookie));
    }
}

/* A silent Read does not see the Write that follows it, even if it has to be repeated. */
CASE(read_before_write)
{
    enum { LEN = 200000, ROUNDS = 10 };
    uint64_t *last = (uint64_t *)(memory + LEN - 8);
    memset(memory, 0, LEN);
    rds_rdma_cookie_t cookie = share(memory, LEN, 0, false);
    for (uint64_t round = 0; client && round < ROUNDS; round++) {
        start("", cookie, 0, memory, LEN, READ | SILENT | NOTIFY);
        start("", cookie, LEN - 8, &(uint64_t){round + 1}, 8, WRITE | SILENT | NOTIFY);
        CHECK(outcome(0) == RDS_RDMA_SUCCESS && *last == round);
        CHECK(outcome(LEN - 8) == RDS_RDMA_SUCCESS);
    }
}

static uint64_t change(int type, struct rds_atomic_args args)
{
    uint64_t old = 0;
    args.local_addr = ADDRESS(&old);
    args.remote_addr = 8;
    args.flags = NOTIFY | SILENT;
    CHECK(send_with("", type, &args, sizeof args) == 0 && outcome(0) == RDS_RDMA_SUCCESS);
    return old;
}

CASE(atomics)
{
    uint64_t *words = (uint64_t *)(memory + 64), old;
    words[1] = 0xf0;
    rds_rdma_cookie_t key = share(words, 16, 0, false);
    if (!client) {
        expect_text(sock, "added");
        CHECK(words[1] == 0x7a11);
        return;
    }
    typedef struct rds_atomic_args args;
    CHECK(change(RDS_CMSG_ATOMIC_FADD, (args){key, .fadd = {0xf}}) == 0xf0);
    CHECK(change(RDS_CMSG_ATOMIC_CSWP, (args){key, .cswp = {1, 2}}) == 0xff);
    CHECK(change(RDS_CMSG_ATOMIC_CSWP, (args){key, .cswp = {0xff, 0x70ff}}) == 0xff);
    CHECK(change(RDS_CMSG_MASKED_ATOMIC_FADD, (args){key, .m_fadd = {0x11, 0x80}}) == 0x70ff);
    CHECK(change(RDS_CMSG_MASKED_ATOMIC_CSWP, (args){key, .m_cswp = {0x10, 0xaaaa, 0xff, 0xf00}}) ==
          0x7010);
    args last = {key, ADDRESS(&old), 8, .fadd = {1}, .flags = NOTIFY};
    CHECK(send_with("added", RDS_CMSG_ATOMIC_FADD, &last, sizeof last) == 5);
    CHECK(outcome(0) == RDS_RDMA_SUCCESS && old == 0x7a10);
}

CASE(bad_ranges)
{
    uint8_t *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    rds_rdma_cookie_t cookie = share(pages, 8000, 0, false);
    expect_refusal(cookie, 7990, WRITE);
    expect_refusal(cookie, 8000, READ);
    /* The rest is still within reach. */
    if (client)
        start("works", cookie, 0, "abc", 4, WRITE);
    else
        expect_text(sock, "works");
    CHECK(client || !strcmp((char *)pages, "abc"));
}

/* The server protects one page of its region, and maps other memory over the next. */
CASE(pinned)
{
    const int rights = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    uint8_t *pages = mmap(NULL, 8192, rights, flags, -1, 0);
    fill(pages, 8192, 1);
    rds_rdma_cookie_t cookie = share(pages, 8192, 0, false);
    CHECK(!mprotect(pages, 4096, PROT_NONE));
    CHECK(mmap(pages + 4096, 4096, rights, flags | MAP_FIXED, -1, 0) != MAP_FAILED);
    meet();
    if (client) {
        start("read", cookie, 0, memory, 8192, READ | RDS_RDMA_FENCE | NOTIFY);
        CHECK(outcome(0) == RDS_RDMA_SUCCESS && holds(memory, 8192, 1));
        start("written", cookie, 4096, "abc", 4, WRITE);
    } else {
        expect_text(sock, "read");
        expect_text(sock, "written");
        CHECK(!pages[4096]);
    }
}

/* Those that are used up are let go of meanwhile, and the first is not. */
CASE(many_single_use_keys)
{
    rds_rdma_cookie_t lasting = share(memory, 8, 0, false);
    for (int i = 0; i <= 70; i++) {
        rds_rdma_cookie_t cookie = i < 70 ? share(memory, 8, RDS_RDMA_USE_ONCE, true) : lasting;
        if (client) {
            start("", cookie, 0, &i, sizeof i, WRITE);
        } else {
            expect_text(sock, "");
            CHECK(!memcmp(memory, &i, sizeof i));
        }
        meet();
    }
}

/* Both sides must be on one machine. */
CASE(stopped_target)
{
    fill(memory, 100000, client);
    rds_rdma_cookie_t cookie = share(memory, 100000, 0, false);
    pid_t other = swap_number(getpid());
    if (client) {
        CHECK(!kill(other, SIGSTOP));
        start("while stopped", cookie, 0, memory, 100000, WRITE | NOTIFY);
        CHECK(outcome(0) == RDS_RDMA_SUCCESS && !kill(other, SIGCONT));
    } else {
        expect_text(sock, "while stopped");
        CHECK(holds(memory, 100000, 1));
    }
}

/* Many short silent Writes, of any length and alignment. Each is followed by its number, which the
 * server watches. The client stops the server during the first half, and one Write is refused. Both
 * sides must be on one host. */
CASE(silent_stream)
{
    enum { WRITES = 4000, SLOT = 200, REFUSED = 2500, LEN = 8 + WRITES * SLOT };
    _Atomic uint64_t *done = (_Atomic uint64_t *)memory;
    memset(memory, 0, LEN);
    rds_rdma_cookie_t cookie = share(memory, LEN, 0, false);
    pid_t other = swap_number(getpid());
    if (client) {
        set_int(sock, SOL_RDS, RDS_RECVERR, 1);
        CHECK(!kill(other, SIGSTOP));
        for (uint64_t i = 1; i <= WRITES; i++) {
            fill(memory, 1 + i % 190, i);
            start("", cookie, 8 + (i - 1) * SLOT + i % 9, memory, 1 + i % 190, WRITE | SILENT);
            start("", cookie, 0, &i, sizeof i, WRITE | SILENT);
            if (i == WRITES / 2)
                CHECK(!kill(other, SIGCONT));
            if (i == REFUSED)
                start("", cookie, LEN - 4, memory, 8, WRITE | SILENT);
        }
        CHECK(send_to(sock, peer, "last", 4, 0) == 4);
        CHECK(outcome(LEN - 4) == RDS_RDMA_REMOTE_ERROR && !is_ready(sock, POLLIN, 0));
        return;
    }
    for (uint64_t i = 1; i <= WRITES; i++) {
        while (atomic_load_explicit(done, memory_order_acquire) < i)
            sched_yield();
        uint8_t *data = memory + 8 + (i - 1) * SLOT + i % 9;
        CHECK(holds(data, 1 + i % 190, i) && !data[1 + i % 190]);
    }
    expect_text(sock, "last");
}

/* Nothing lands once the key has been freed, although the Writes keep coming. */
CASE(freed_under_silent_writes)
{
    _Atomic uint64_t *word = (_Atomic uint64_t *)memory;
    *word = 0;
    rds_rdma_cookie_t cookie = share(memory, 8, 0, false);
    if (client) {
        for (uint64_t i = 1; !is_ready(sock, POLLIN, 0);)
            for (int more = 100; more > 0; more--, i++)
                start("", cookie, 0, &i, sizeof i, WRITE | SILENT);
        expect_text(sock, "freed");
        CHECK(send_to(sock, peer, "last", 4, 0) == 4);
        return;
    }
    while (*word < 1000)
        sched_yield();
    CHECK(!free_key(cookie));
    *word = 0;
    CHECK(send_to(sock, peer, "freed", 5, 0) == 5);
    expect_text(sock, "last");
    CHECK(*word == 0);
}

static void print_rate(double began)
{
    meet();
    printf("rate %f\n", count / (now() - began) / 1e6);
}

/* For scripts/compare: Writes of 64 bytes, of which the last is never silent. */
static void measure(uint64_t flags)
{
    rds_rdma_cookie_t cookie = share(memory, 65536, 0, false);
    double began = now();
    if (client) {
        for (long i = 1; i <= count; i++)
            start(i < count ? "" : "last", cookie, i * 192 % 65536, memory, 64, WRITE | flags);
    } else {
        while (recv(sock, memory + 65536, 8, 0) == 0)
            continue;
    }
    print_rate(began);
}

/* For scripts/compare: plain messages of 64 bytes. */
CASE(message_rate)
{
    meet();
    double began = now();
    for (long i = 0; i < count; i++)
        CHECK((client ? send_to(sock, peer, memory, 64, 0) : recv(sock, memory, 64, 0)) == 64);
    print_rate(began);
}

CASE(normal_rate) { measure(0); }

CASE(silent_rate) { measure(SILENT); }
