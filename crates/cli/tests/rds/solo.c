/* What one program can see of the socket interface. LOCAL is an IPv4 address. */

#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "cases.h"

static uint8_t data[MIB];

static int bind_to(int fd, const char *ip, uint16_t number)
{
    struct sockaddr_in address = {AF_INET, htons(number), {inet_addr(ip)}};
    return bind(fd, (struct sockaddr *)&address, sizeof address);
}

CASE(naming)
{
    FAILS(socket(AF_RDS, SOCK_DGRAM, 0), ESOCKTNOSUPPORT);
    FAILS(socket(AF_RDS, SOCK_SEQPACKET, 1), ESOCKTNOSUPPORT);
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
    union address taken = here(port), reserved = here(1), any = here(0), name;
    CHECK(!getsockname(fd, &name.any, &(socklen_t){sizeof name}) &&
          name.any.sa_family == AF_UNSPEC);
    FAILS(getpeername(fd, &name.any, &(socklen_t){sizeof name}), ENOTCONN);
    FAILS(send_to(fd, taken, "x", 1, 0), ENOTCONN);
    FAILS(bind_to(fd, "0.0.0.0", 9), EINVAL);
    FAILS(bind_to(fd, "224.0.0.1", 9), EINVAL);
    FAILS(bind_to(fd, "192.0.2.77", 9), EADDRNOTAVAIL);
    FAILS(bind(fd, &taken.any, 8), EINVAL);
    FAILS(bind(fd, &taken.any, sizeof taken), EADDRINUSE);
    FAILS(bind(fd, &reserved.any, sizeof reserved), EINVAL);
    CHECK(!bind(fd, &any.any, sizeof any));
    FAILS(bind(fd, &any.any, sizeof any), EINVAL);
    CHECK(!getsockname(fd, &name.any, &(socklen_t){sizeof name}) && name.v4.sin_port);
    FAILS(listen(fd, 1), EOPNOTSUPP);
    FAILS(accept(fd, NULL, NULL), EOPNOTSUPP);
    FAILS(shutdown(fd, SHUT_RDWR), EOPNOTSUPP);
    FAILS(send(fd, "x", 1, 0), ENOTCONN);
    FAILS(connect(fd, &(struct sockaddr){AF_INET}, sizeof(struct sockaddr)), EDESTADDRREQ);
    FAILS(connect(fd, &(struct sockaddr){AF_UNIX}, sizeof(struct sockaddr)), EAFNOSUPPORT);
    CHECK(!connect(fd, &taken.any, sizeof taken) && send(fd, "x", 1, 0) == 1);
    expect_text(sock, "x");
    /* A port is free as soon as it is closed, and those who knew it find its next holder. */
    for (int i = 0; i < 20; i++) {
        close(sock);
        sock = open_at(port);
        CHECK(send(fd, "again", 5, 0) == 5);
        expect_text(sock, "again");
    }
    close(fd);
}

CASE(loopback_ping)
{
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
    CHECK(!bind_to(fd, "127.0.0.1", 0));
    union address absent = {.v4 = {AF_INET, 0, {inet_addr("192.0.2.77")}}};
    union address present = {.v4 = {AF_INET, 0, {inet_addr("127.0.0.1")}}};
    CHECK(send_to(fd, absent, "", 0, 0) == 0 && send_to(fd, present, "", 0, 0) == 0);
    CHECK(receive(fd, data, sizeof data).from.v4.sin_addr.s_addr == present.v4.sin_addr.s_addr);
}

CASE(options)
{
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0), number = 0;
    uint8_t tos = 0;
    CHECK(get_int(fd, SOL_SOCKET, SO_DOMAIN) == AF_RDS);
    set_int(fd, SOL_SOCKET, SO_SNDBUF, 10000);
    CHECK(get_int(fd, SOL_SOCKET, SO_SNDBUF) == 20000);
    CHECK(get_int(fd, SOL_RDS, SO_RDS_TRANSPORT) == RDS_TRANS_NONE);
    FAILS(ioctl(fd, SIOCRDSSETTOS, &tos), ENOTTY);
    FAILS(setsockopt(fd, SOL_RDS, SO_RDS_TRANSPORT, &(int){3}, sizeof(int)), EINVAL);
    FAILS(setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &peer, sizeof peer.v4), ENOTCONN);
    FAILS(setsockopt(fd, SOL_RDS, RDS_GET_MR, data, sizeof(struct rds_get_mr_args)), ENOTCONN);
    set_int(fd, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP);
    FAILS(setsockopt(fd, SOL_RDS, SO_RDS_TRANSPORT, &number, sizeof number), EOPNOTSUPP);
    FAILS(setsockopt(fd, SOL_RDS, RDS_RECVERR, &number, 1), EINVAL);
    FAILS(setsockopt(fd, SOL_RDS, 99, &number, sizeof number), ENOPROTOOPT);
    FAILS(setsockopt(fd, IPPROTO_TCP, 1, &number, sizeof number), ENOPROTOOPT);
    set_int(fd, SOL_RDS, RDS_RECVERR, 7);
    CHECK(get_int(fd, SOL_RDS, RDS_RECVERR) == 1);

    union address self = here(port + 1);
    CHECK(!bind(fd, &self.any, sizeof self));
    FAILS(send_to(fd, self, data, 10001, 0), EMSGSIZE);
    FAILS(setsockopt(fd, SOL_RDS, RDS_GET_MR, data, sizeof(struct rds_get_mr_args)), EOPNOTSUPP);
    struct rds_info_socket all[16];
    socklen_t len = sizeof all;
    CHECK(getsockopt(fd, SOL_RDS, RDS_INFO_SOCKETS, all, &len) == sizeof *all);
    while (all[number].bound_port != self.v4.sin_port)
        CHECK(++number < (int)(len / sizeof *all));
    CHECK(all[number].sndbuf == 10000 && all[number].bound_addr == self.v4.sin_addr.s_addr);
    close(fd);
}

static int get_mr(uint64_t address, uint64_t len)
{
    struct rds_get_mr_args args = {{address, len}};
    return setsockopt(sock, SOL_RDS, RDS_GET_MR, &args, sizeof args);
}

static ssize_t transfer(void *list, uint64_t parts, uint64_t room)
{
    struct rds_rdma_args args = {1, {0, room}, ADDRESS(list), parts};
    return send_with("", RDS_CMSG_RDMA_ARGS, &args, sizeof args);
}

CASE(bad_requests)
{
    struct rds_iovec part = {ADDRESS(data), 100}, unmapped = {4096, 100},
                     empty = {ADDRESS(data), 0};
    struct rds_atomic_args crooked = {1, ADDRESS(data) | 1};
    union address v6 = {.v6 = {AF_INET6, htons(9), .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    FAILS(send_to(sock, peer, "x", 1, MSG_OOB), EOPNOTSUPP);
    FAILS(send_to(sock, v6, "x", 1, 0), EOPNOTSUPP);
    FAILS(send_to(sock, (union address){.v4 = {AF_INET, 9}}, "x", 1, 0), EINVAL);
    FAILS(send_with("", 77, data, 8), EINVAL);
    FAILS(send_with("", RDS_CMSG_RDMA_ARGS, data, 8), EINVAL);
    FAILS(send_with("", RDS_CMSG_RDMA_DEST, &(uint64_t){12345}, 8), EINVAL);
    FAILS(send_with("", RDS_CMSG_ATOMIC_FADD, &crooked, sizeof crooked), EFAULT);
    FAILS(transfer(&part, 0, 100), EINVAL);
    FAILS(transfer(&part, 1025, 100), EMSGSIZE);
    FAILS(transfer(&part, 1, MIB + 1), EMSGSIZE);
    FAILS(transfer(&part, 1, 99), EINVAL);
    FAILS(transfer(&empty, 1, 100), EINVAL);
    FAILS(transfer(&unmapped, 1, 100), EFAULT);
    FAILS(transfer((void *)4096, 1, 100), EFAULT);
    FAILS(get_mr(ADDRESS(data), 0), EINVAL);
    FAILS(get_mr(-8, 16), EINVAL);
    FAILS(get_mr(ADDRESS(data), 2 * MIB), EMSGSIZE);
    FAILS(get_mr(4096, 100), EFAULT);
    FAILS(get_mr(ADDRESS("read-only"), 4), EFAULT);
    FAILS(setsockopt(sock, SOL_RDS, RDS_GET_MR, data, 8), EINVAL);
    CHECK(!setsockopt(sock, SOL_RDS, RDS_FREE_MR, &(struct rds_free_mr_args){0}, 16));
}

static void ignore(int signal) {}

CASE(receiving)
{
    char got[8] = "";
    struct epoll_event event = {EPOLLIN};
    int epoll = epoll_create1(0);
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, sock, &event) && !epoll_wait(epoll, &event, 1, 0));
    CHECK(send_to(sock, here(port), "truncated", 9, 0) == 9 &&
          epoll_wait(epoll, &event, 1, -1) == 1);
    CHECK(recv(sock, got, 2, MSG_PEEK | MSG_TRUNC) == 9 && is_ready(sock, POLLIN, 0));
    struct msghdr message = {.msg_iov = &(struct iovec){got, 5}, .msg_iovlen = 1};
    CHECK(recvmsg(sock, &message, 0) == 5 && message.msg_flags == MSG_TRUNC &&
          !strcmp(got, "trunc"));
    FAILS(recv(sock, got, 1, MSG_DONTWAIT), EAGAIN);
    FAILS(recv(sock, got, 1, MSG_ERRQUEUE), EAGAIN);

    struct sigaction action = {.sa_handler = ignore};
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    FAILS(recv(sock, got, 1, 0), EINTR);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    CHECK(!setsockopt(sock, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 5000},
                      sizeof(struct timeval)));
    FAILS(recv(sock, got, 1, 0), ETIMEDOUT);
    CHECK(send_to(sock, here(port), "", 0, 0) == 0 && is_ready(sock, POLLIN, -1));
}

/* More senders than can deliver without the keeper, of which half share the parent's socket. */
CASE(many_processes)
{
    enum { CHILDREN = 80, EACH = 200 };
    int shared = open_at(0), next[CHILDREN] = {0}, status;
    for (int child = 0; child < CHILDREN; child++) {
        if (fork())
            continue;
        close(sock);
        int fd = child % 2 ? shared : open_at(0);
        for (int i = 0; i < EACH; i++)
            CHECK(send_to(fd, here(port), (int[]){child, i}, 8, 0) == 8);
        exit(0);
    }
    for (int left = CHILDREN * EACH, got[2]; left; left--)
        CHECK(recv(sock, got, 8, 0) == 8 && got[1] == next[got[0]]++);
    while (wait(&status) > 0)
        CHECK(status == 0);
    close(shared);
}

/* PEER has no RDS, so nothing is ever acknowledged. */
CASE(cancelling)
{
    struct rds_iovec part = {ADDRESS(data), 100};
    struct rds_rdma_args args = {1, {0, 100}, ADDRESS(&part), 1, RDS_RDMA_NOTIFY_ME, 42};
    set_int(sock, SOL_SOCKET, SO_SNDBUF, 10000);
    CHECK(send_with("", RDS_CMSG_RDMA_ARGS, &args, sizeof args) == 0);
    for (int i = 0; i < 3; i++)
        CHECK(is_ready(sock, POLLOUT, 0) && send_to(sock, peer, data, 4000, 0) == 4000);
    CHECK(!is_ready(sock, POLLOUT, 0));
    FAILS(send_to(sock, peer, data, 1, MSG_DONTWAIT), EAGAIN);
    CHECK(!setsockopt(sock, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0, 5000},
                      sizeof(struct timeval)));
    FAILS(send_to(sock, peer, data, 1, 0), ETIMEDOUT);
    union address other = there(port + 1);
    CHECK(!setsockopt(sock, SOL_RDS, RDS_CANCEL_SENT_TO, &other, sizeof other.v4));
    CHECK(!is_ready(sock, POLLOUT, 0));
    CHECK(!setsockopt(sock, SOL_RDS, RDS_CANCEL_SENT_TO, &peer, sizeof peer.v4));
    CHECK(is_ready(sock, POLLOUT, 0));
    struct arrival got = receive(sock, NULL, 0);
    CHECK(got.notification.user_token == 42 && got.notification.status == RDS_RDMA_CANCELED);
}
