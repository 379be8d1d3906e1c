/* rds-cases server|client|solo LOCAL PEER TCP_PORT [--tcp] [--linux] [--count N] [--port N]
 *     CASE...
 *
 * The two sides keep in step over TCP. --linux says that the server is the kernel's RDS. */

#include <netinet/tcp.h>
#include <time.h>

#include "cases.h"

bool client, exact = true;
long count = 1000;
int sock;
uint16_t port;
union address peer;

static struct {
    const char *name;
    void (*run)(void);
} cases[64];
static int case_count, partner = -1, transport = -1;
static union address ours, theirs;

void add_case(const char *name, void (*run)(void))
{
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

static union address parse(const char *text)
{
    union address address = {.v6.sin6_family = strchr(text, ':') ? AF_INET6 : AF_INET};
    void *ip = strchr(text, ':') ? (void *)&address.v6.sin6_addr : &address.v4.sin_addr;
    CHECK(inet_pton(address.any.sa_family, text, ip) == 1);
    return address;
}

static union address at(union address address, uint16_t number)
{
    address.v4.sin_port = htons(number);
    return address;
}

union address here(uint16_t number) { return at(ours, number); }

union address there(uint16_t number) { return at(theirs, number); }

uint64_t swap_number(uint64_t number)
{
    CHECK(write(partner, &number, sizeof number) == sizeof number);
    CHECK(recv(partner, &number, sizeof number, MSG_WAITALL) == sizeof number);
    return number;
}

void meet(void) { swap_number(0); }

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void set_int(int fd, int level, int name, int value)
{
    CHECK(!setsockopt(fd, level, name, &value, sizeof value));
}

int get_int(int fd, int level, int name)
{
    int value;
    CHECK(!getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
    return value;
}

int open_at(uint16_t number)
{
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
    union address address = here(number);
    CHECK(fd >= 0);
    if (transport >= 0)
        set_int(fd, SOL_RDS, SO_RDS_TRANSPORT, transport);
    CHECK(!bind(fd, &address.any, sizeof address));
    return fd;
}

bool is_ready(int fd, short events, int millis)
{
    return poll(&(struct pollfd){fd, events}, 1, millis) == 1;
}

void fill(void *data, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        ((uint8_t *)data)[i] = seed + i % 251;
}

bool holds(const void *data, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        if (((const uint8_t *)data)[i] != (uint8_t)(seed + i % 251))
            return false;
    return true;
}

ssize_t send_to(int fd, union address to, const void *data, size_t len, int flags)
{
    return sendto(fd, data, len, flags, &to.any, sizeof to);
}

ssize_t send_with(const char *text, int type, const void *control, size_t len)
{
    struct {
        struct cmsghdr header;
        char data[128];
    } space = {{CMSG_LEN(len), SOL_RDS, type}};
    struct iovec part = {(char *)text, strlen(text)};
    memcpy(space.data, control, len);
    return sendmsg(sock, &(struct msghdr){&peer, sizeof peer, &part, 1, &space, CMSG_SPACE(len)},
                   0);
}

struct arrival receive(int fd, void *into, size_t room)
{
    struct arrival got = {0};
    /* Room for one notification, so that they come singly. */
    struct {
        struct cmsghdr header;
        struct rds_rdma_notify data;
    } space = {0};
    struct iovec part = {into, room};
    struct msghdr message = {&got.from, sizeof got.from, &part, 1, &space, sizeof space};
    CHECK((got.len = recvmsg(fd, &message, 0)) >= 0 && !message.msg_flags);
    int type = message.msg_controllen ? space.header.cmsg_type : 0;
    got.cookie = type == RDS_CMSG_RDMA_DEST ? space.data.user_token : 0;
    got.uncongested = type == RDS_CMSG_CONG_UPDATE ? space.data.user_token : 0;
    got.is_notification = type == RDS_CMSG_RDMA_STATUS;
    got.notification = space.data;
    return got;
}

void expect_text(int fd, const char *text)
{
    char got[64] = "";
    CHECK(receive(fd, got, sizeof got - 1).len == (ssize_t)strlen(text) && !strcmp(got, text));
}

uint64_t counter(const char *name)
{
    static struct rds_info_counter all[256];
    socklen_t len = 0;
    FAILS(getsockopt(sock, SOL_RDS, RDS_INFO_COUNTERS, all, &len), ENOSPC);
    CHECK(len <= sizeof all &&
          getsockopt(sock, SOL_RDS, RDS_INFO_COUNTERS, all, &len) == sizeof *all);
    size_t i = 0;
    while (strcmp((char *)all[i].name, name))
        CHECK(++i < len / sizeof *all);
    return all[i].value;
}

static void find_partner(uint16_t number)
{
    union address address = client ? there(number) : here(number);
    partner = socket(address.any.sa_family, SOCK_STREAM, 0);
    if (client) {
        CHECK(!connect(partner, &address.any, sizeof address));
    } else {
        set_int(partner, SOL_SOCKET, SO_REUSEADDR, 1);
        CHECK(!bind(partner, &address.any, sizeof address) && !listen(partner, 1));
        CHECK((partner = accept(partner, NULL, NULL)) >= 0);
    }
    set_int(partner, IPPROTO_TCP, TCP_NODELAY, 1);
}

static void run(const char *name)
{
    int i = 0;
    while (strcmp(cases[i].name, name))
        CHECK(++i < case_count);
    port += 10;
    sock = open_at(port);
    peer = there(partner < 0 ? port : swap_number(port));
    cases[i].run();
    if (partner >= 0)
        meet();
    close(sock);
    printf("%s: passed\n", name);
}

int main(int argc, char **argv)
{
    CHECK(argc > 5);
    setvbuf(stdout, NULL, _IOLBF, 0);
    client = !strcmp(argv[1], "client");
    ours = parse(argv[2]);
    theirs = parse(argv[3]);
    port = client ? 5000 : 4000;
    if (strcmp(argv[1], "solo"))
        find_partner(atoi(argv[4]));
    for (char **word = argv + 5; *word; word++) {
        if (!strcmp(*word, "--tcp"))
            transport = RDS_TRANS_TCP;
        else if (!strcmp(*word, "--linux"))
            exact = false;
        else if (!strcmp(*word, "--count"))
            count = atol(*++word);
        else if (!strcmp(*word, "--port"))
            port = atoi(*++word);
        else
            run(*word);
    }
}
