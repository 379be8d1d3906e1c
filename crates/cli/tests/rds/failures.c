/* Programs beside which the test kills keepers, or plays the peer. */

#include <signal.h>

#include "cases.h"

static uint8_t data[MIB];
static volatile sig_atomic_t is_told_to_stop;

static void note_signal(int signal) { is_told_to_stop = 1; }

static void announce(void)
{
    CHECK(!sigaction(SIGUSR1,
                     &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART}, NULL));
    meet();
    puts("running");
}

/* The longest fit no lane, so the keeper has them on one host too. */
static ssize_t stream_len(long number)
{
    return sizeof number + (number % 211 == 0 ? 600000 : number % 13 == 0 ? 9000 : number % 100);
}

/* Each message is its number, padded with the low byte of that. */
static void send_number(int fd, long number, ssize_t len)
{
    memset(data, number, len);
    memcpy(data, &number, sizeof number);
    CHECK(send_to(fd, peer, data, len, 0) == len);
}

/* Two sockets send in turn until SIGUSR1, and end with -1. The server answers every 16th. */
CASE(stream)
{
    enum { PERIOD = 16 };
    int other = open_at(port + 1), senders[] = {sock, other};
    long number = 0, answered = 0, got;
    for (int i = 0; i < 2; i++)
        set_int(senders[i], SOL_SOCKET, SO_SNDBUF, MIB);
    announce();
    if (client) {
        for (; !is_told_to_stop; number++) {
            send_number(senders[number % 2], number, stream_len(number));
            for (; recv(sock, &got, sizeof got, MSG_DONTWAIT) > 0; answered += PERIOD)
                CHECK(got == answered);
        }
        for (int i = 0; i < 2; i++)
            send_number(senders[i], -1, sizeof number);
        for (; recv(sock, &got, sizeof got, 0) > 0 && got >= 0; answered += PERIOD)
            CHECK(got == answered);
        CHECK(got == -1 && answered >= number && (long)swap_number(0) == number);
    } else {
        for (long next[] = {0, 1}, ends = 0; ends < 2;) {
            struct arrival arrival = receive(sock, data, sizeof data);
            bool is_second = arrival.from.v4.sin_port != peer.v4.sin_port;
            memcpy(&got, data, sizeof got);
            if (got == -1) {
                ends++;
                continue;
            }
            CHECK(got == next[is_second] && arrival.len == stream_len(got));
            CHECK(arrival.len == sizeof got || data[arrival.len - 1] == (uint8_t)got);
            next[is_second] += 2;
            if (got % PERIOD == 0)
                send_number(sock, got, sizeof got);
            if (++number % 100 == 0)
                putchar('\n');
        }
        send_number(sock, -1, sizeof number);
        swap_number(number);
    }
    printf("%ld messages\n", number);
    FAILS(recv(sock, data, 1, MSG_DONTWAIT), EAGAIN);
    close(other);
}

/* Until SIGUSR1 the client writes a number, and sends it too. The server echoes what arrives. Each
 * Write is reported once, and the message of one that has succeeded arrives once. */
CASE(stream_of_writes)
{
    enum { MOST = 1 << 22, DEPTH = 8, REPORTED = 1, SUCCEEDED = 2, ECHOED = 4 };
    static uint8_t fates[MOST];
    static long word;
    rds_rdma_cookie_t cookie = 0;
    struct rds_get_mr_args region = {{ADDRESS(&word), sizeof word}, ADDRESS(&cookie)};
    CHECK(client || !setsockopt(sock, SOL_RDS, RDS_GET_MR, &region, sizeof region));
    cookie = swap_number(cookie);
    announce();
    char text[16];
    for (long last = -1; !client; putchar('\n')) {
        memset(text, 0, sizeof text);
        ssize_t len = receive(sock, text, sizeof text - 1).len;
        CHECK(send_to(sock, peer, text, len, 0) == len);
        if (!len)
            return;
        CHECK(atol(text) > last && __atomic_load_n(&word, __ATOMIC_ACQUIRE) >= atol(text));
        last = atol(text);
    }
    long sent = 0, reported = 0;
    for (bool has_ended = false;;) {
        for (; !is_told_to_stop && sent < MOST && sent < reported + DEPTH; sent++) {
            struct rds_iovec part = {ADDRESS(&sent), sizeof sent};
            struct rds_rdma_args write = {cookie,
                                          {0, sizeof sent},
                                          ADDRESS(&part),
                                          1,
                                          RDS_RDMA_READWRITE | RDS_RDMA_NOTIFY_ME,
                                          sent};
            snprintf(text, sizeof text, "%d", (int)sent);
            CHECK(send_with(text, RDS_CMSG_RDMA_ARGS, &write, sizeof write) > 0);
        }
        if (reported == sent && !has_ended)
            CHECK((has_ended = send_to(sock, peer, "", 0, 0) == 0));
        memset(text, 0, sizeof text);
        struct arrival got = receive(sock, text, sizeof text - 1);
        if (!got.is_notification && !got.len)
            break;
        uint8_t *fate =
            &fates[got.is_notification ? (long)got.notification.user_token : atol(text)];
        CHECK(!(*fate & (got.is_notification ? REPORTED : ECHOED)));
        *fate |= !got.is_notification      ? ECHOED
                 : got.notification.status ? REPORTED
                                           : REPORTED | SUCCEEDED;
        reported += got.is_notification;
    }
    for (long number = 0; number < sent; number++)
        CHECK(fates[number] & REPORTED && (!(fates[number] & SUCCEEDED) || fates[number] & ECHOED));
}

/* Prints the text at the start of each message, up to an empty one. */
CASE(print_messages)
{
    puts("waiting");
    for (ssize_t len; (len = receive(sock, data, sizeof data).len);)
        printf("<%.*s>", (int)len, data);
}

CASE(hold_a_port)
{
    puts("waiting");
    pause();
}

/* The answer to the ping shows that the message has been dealt with. */
CASE(send_and_ping)
{
    CHECK(send_to(sock, there(4010), "wake up", 7, 0) == 7 &&
          send_to(sock, there(0), "", 0, 0) == 0);
    expect_text(sock, "");
}
