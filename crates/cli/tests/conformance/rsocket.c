/* rsockets, which should behave as the kernel's sockets do. */
#include "suite.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define LIMIT_MS ((int)(TIME_LIMIT * 1000))
#define LEFT_BEHIND (60 * KIB)
#define PEER ((struct sockaddr *)&peer_address)
#define PORT_OF(address) (((struct sockaddr_in *)&(address))->sin_port)

static void set_option(int fd, int level, int name, int value)
{
    OK(rsetsockopt(fd, level, name, &value, sizeof value));
}

static int option(int fd, int level, int name)
{
    int value;
    OK(rgetsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
    return value;
}

static int events(int fd, short wanted, int ms)
{
    struct pollfd request = {fd, wanted};
    CHECK(rpoll(&request, 1, ms) >= 0);
    return request.revents;
}

static int new_socket(int type)
{
    int fd = rsocket(local_address.ss_family, type, 0);
    CHECK(fd >= 0);
    set_option(fd, SOL_RDMA, RDMA_IOMAPSIZE, 1);
    return fd;
}

/* The server's is bound, and the client's peer_address leads to it. */
static int addressed_socket(int type)
{
    int fd = new_socket(type);
    struct sockaddr_storage bound = {0};
    if (server) {
        OK(rbind(fd, LOCAL, sizeof local_address));
        OK(rgetsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}));
        if (type == SOCK_STREAM)
            OK(rlisten(fd, 1));
        TELL(PORT_OF(bound));
    } else {
        HEAR(PORT_OF(peer_address));
    }
    return fd;
}

/* The connection is made before the server asks for it. */
static int connection(void)
{
    int fd = addressed_socket(SOCK_STREAM);
    if (client)
        OK(rconnect(fd, PEER, sizeof peer_address));
    barrier();
    if (client)
        return fd;
    int accepted = raccept(fd, NULL, NULL);
    CHECK(accepted >= 0);
    OK(rclose(fd));
    return accepted;
}

static void check_stream_basics(void)
{
    int fd = connection();
    char head[3], tail[8] = "";
    struct iovec parts[] = {{head, 3}, {NULL, 0}, {tail, 7}};
    struct sockaddr_storage ours = {0}, theirs = {0}, told;
    OK(rgetsockname(fd, (struct sockaddr *)&ours, &(socklen_t){sizeof ours}));
    OK(rgetpeername(fd, (struct sockaddr *)&theirs, &(socklen_t){sizeof theirs}));
    TELL(ours);
    HEAR(told);
    OK(memcmp(&told, &theirs, sizeof told));
    FAILS_WITH(rrecv(fd, head, 1, MSG_DONTWAIT), EAGAIN);
    barrier();
    if (client) {
        EQ(rwritev(fd, (struct iovec[]){{"01234", 5}, {"56789", 5}}, 2), 10);
        OK(rshutdown(fd, SHUT_WR));
        FAILS_WITH(rsend(fd, "x", 1, 0), EPIPE);
        EQ(rrecv(fd, tail, 7, MSG_WAITALL), 3);
        OK(strcmp(tail, "bye"));
    } else {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
        EQ(rrecvmsg(fd, &message, MSG_PEEK | MSG_WAITALL), 10);
        memset(tail, 0, sizeof tail);
        EQ(rreadv(fd, parts, 3), 10);
        CHECK(!memcmp(head, "012", 3) && !strcmp(tail, "3456789"));
        EQ(rread(fd, head, 1), 0);
        EQ(rwrite(fd, "bye", 3), 3);
    }
    OK(rclose(fd));
    FAILS_WITH(rclose(fd), EBADF);
}

CASE(a_stream_scatters_peeks_and_half_closes, EXACT) { check_stream_basics(); }

CASE(a_stream_works_over_ipv6, EXACT | IPV6)
{
    use_ipv6();
    check_stream_basics();
}

#define FLOOD (3 * MIB)

/* Short pieces use up the credits, and long ones the buffers. */
static void *flood(void *fd)
{
    uint8_t *bytes = map_buffer(FLOOD);
    fill(bytes, FLOOD, 7);
    for (size_t at = 0, count = 0, length; at < FLOOD; at += length) {
        length = ++count < 3000 ? 1 + count % 100 : count * 7919 % 200000 + 1;
        length = length < FLOOD - at ? length : FLOOD - at;
        EQ(rsend(*(int *)fd, bytes + at, length, 0), length);
    }
    return NULL;
}

CASE(a_reader_and_a_writer_share_a_socket, EXACT)
{
    int fd = connection();
    uint8_t *bytes = map_buffer(FLOOD);
    pthread_t writer = blocked_thread(flood, &fd);
    EQ(rrecv(fd, bytes, FLOOD, MSG_WAITALL), FLOOD);
    FILLED(bytes, FLOOD, 7);
    OK(pthread_join(writer, NULL));
}

CASE(a_full_socket_is_not_writable_and_closing_loses_nothing, EXACT)
{
    int fd = connection();
    uint8_t *bytes = map_buffer(MIB);
    ssize_t total = 0;
    if (client) {
        fill(bytes, MIB, 3);
        OK(rfcntl(fd, F_SETFL, O_NONBLOCK));
        CHECK(rfcntl(fd, F_GETFL) & O_NONBLOCK);
        while (events(fd, POLLOUT, total ? QUIET_MS : LIMIT_MS))
            total += rsend(fd, bytes + total, MIB - total, 0);
        CHECK(total > 0 && total < (ssize_t)MIB);
        OK(rclose(fd));
        TELL(total);
    } else {
        HEAR(total);
        EQ(rrecv(fd, bytes, MIB, MSG_WAITALL), total);
        FILLED(bytes, total, 3);
        EQ(events(fd, POLLIN, 0), POLLIN | POLLHUP);
        FAILS_WITH(rsend(fd, "x", 1, 0), ECONNRESET);
    }
}

CASE(a_refused_connection_is_reported, EXACT)
{
    int fd = addressed_socket(SOCK_STREAM);
    /* This keeps the server's host answering. It comes first, so as to get another port. */
    struct sockaddr_storage closed = peer_address;
    addressed_socket(SOCK_STREAM);
    if (server)
        OK(rshutdown(fd, SHUT_RDWR));
    barrier();
    if (server)
        return;
    FAILS_WITH(rconnect(fd, (struct sockaddr *)&closed, 3), EINVAL);
    FAILS_WITH(rconnect(fd, (struct sockaddr *)&closed, sizeof closed), ECONNREFUSED);
    OK(rfcntl(fd, F_SETFL, O_NONBLOCK));
    EQ(rconnect(fd, (struct sockaddr *)&closed, sizeof closed), -1);
    if (errno == EINPROGRESS) {
        CHECK(events(fd, POLLOUT, LIMIT_MS) & POLLERR);
        errno = option(fd, SOL_SOCKET, SO_ERROR);
    }
    EQ(errno, ECONNREFUSED);
    OK(rfcntl(fd, F_SETFL, 0));
    OK(rconnect(fd, PEER, sizeof peer_address));
}

CASE(a_binding_outlasts_a_refused_connection, EXACT)
{
    int fd = addressed_socket(SOCK_STREAM);
    struct sockaddr_storage closed = peer_address, bound = local_address, seen;
    int other = addressed_socket(SOCK_STREAM);
    if (server)
        OK(rshutdown(fd, SHUT_RDWR));
    barrier();
    if (server)
        return;
    OK(rbind(other, LOCAL, sizeof local_address));
    OK(rgetsockname(other, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}));
    OK(rclose(other));
    OK(rbind(fd, (struct sockaddr *)&bound, sizeof bound));
    FAILS_WITH(rconnect(fd, (struct sockaddr *)&closed, sizeof closed), ECONNREFUSED);
    OK(rconnect(fd, PEER, sizeof peer_address));
    OK(rgetsockname(fd, (struct sockaddr *)&seen, &(socklen_t){sizeof seen}));
    EQ(PORT_OF(seen), PORT_OF(bound));
}

CASE(a_server_that_speaks_no_mpa_is_reported, EXACT | IWARP)
{
    if (client) {
        int fd = addressed_socket(SOCK_STREAM);
        FAILS_WITH(rconnect(fd, PEER, sizeof peer_address), EPROTO);
        return;
    }
    static const char banner[] = "220 This server greets its clients in plain words.\r\n";
    struct sockaddr_storage bound;
    int fd = socket(local_address.ss_family, SOCK_STREAM, 0);
    OK(bind(fd, LOCAL, sizeof local_address));
    OK(listen(fd, 1));
    OK(getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}));
    TELL(PORT_OF(bound));
    EQ(write(accept(fd, NULL, NULL), banner, sizeof banner), sizeof banner);
}

static int receive_a_byte(void *fd) { return rrecv(*(int *)fd, &(char){0}, 1, 0); }
static int poll_for_ever(void *fd) { return rpoll(&(struct pollfd){*(int *)fd, POLLIN}, 1, -1); }

CASE(waits_end_by_signal_cancellation_or_time, EXACT)
{
    int fd = connection();
    check_interruptible(receive_a_byte, &fd);
    check_interruptible(poll_for_ever, &fd);
    check_cancellable(receive_a_byte, &fd);
    check_cancellable(poll_for_ever, &fd);
    struct timeval brief = {.tv_usec = 1000};
    OK(rsetsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof brief));
    FAILS_WITH(receive_a_byte(&fd), EAGAIN);
    barrier();
    EQ(rsend(fd, "x", 1, 0), 1);
    EQ(events(fd, POLLIN, LIMIT_MS), POLLIN);
}

CASE(select_and_epoll_mix_sockets_and_pipes, EXACT)
{
    int fd = connection(), ends[2], set = NEWER(repoll_create)(0);
    OK(pipe(ends));
    int watched[] = {fd, ends[0]};
    EACH(member, watched) {
        struct epoll_event wanted = {EPOLLIN, {.fd = *member}};
        OK(NEWER(repoll_ctl)(set, EPOLL_CTL_ADD, *member, &wanted));
        FAILS_WITH(NEWER(repoll_ctl)(set, EPOLL_CTL_ADD, *member, &wanted), EEXIST);
    }
    REPEAT(round, 3) {
        fd_set reading;
        struct epoll_event ready[2];
        FD_ZERO(&reading);
        EACH(member, watched)
            FD_SET(*member, &reading);
        barrier();
        if (round)
            EQ(round == 1 ? rwrite(fd, "x", 1) : write(ends[1], "x", 1), 1);
        struct timeval limit = {round ? TIME_LIMIT : 0, 1000};
        EQ(rselect(FD_SETSIZE, &reading, NULL, NULL, &limit), round);
        CHECK(FD_ISSET(fd, &reading) == (round > 0) && FD_ISSET(ends[0], &reading) == (round > 1));
        EQ(NEWER(repoll_wait)(set, ready, 2, 1), round);
        if (round == 1)
            CHECK(ready[0].data.fd == fd && ready[0].events == EPOLLIN);
    }
    OK(rclose(set));
}

CASE(epoll_reports_each_edge_once, EXACT)
{
    int fd = connection(), ends[2], set = NEWER(repoll_create)(0);
    OK(pipe(ends));
    int watched[] = {fd, ends[0]};
    EACH(member, watched) {
        struct epoll_event wanted = {EPOLLIN | EPOLLET, {.fd = *member}};
        OK(NEWER(repoll_ctl)(set, EPOLL_CTL_ADD, *member, &wanted));
    }
    /* Nothing is read, so only the first byte of each changes the readiness. */
    REPEAT(round, 4) {
        struct epoll_event ready[2];
        barrier();
        EQ(round % 2 ? write(ends[1], "x", 1) : rwrite(fd, "x", 1), 1);
        EQ(NEWER(repoll_wait)(set, ready, 2, LIMIT_MS), 1);
        EQ(ready[0].data.fd, watched[round % 2]);
        EQ(NEWER(repoll_wait)(set, ready, 2, 1), 0);
    }
    barrier();
}

static void use_and_close_inherited(void *fd)
{
    EQ(rsend(*(int *)fd, "x", 1, 0), -1);
    OK(rclose(*(int *)fd));
    OK(rclose(new_socket(SOCK_STREAM)));
}

CASE(a_child_leaves_its_parents_socket_alone, EXACT)
{
    int fd = connection();
    in_child(use_and_close_inherited, &fd);
    EQ(rsend(fd, "x", 1, 0), 1);
    EQ(receive_a_byte(&fd), 1);
}

CASE(a_killed_peer_ends_the_stream, EXACT)
{
    if (server)
        become_mortal();
    int fd = connection();
    EQ(client ? receive_a_byte(&fd) : rsend(fd, "x", 1, 0), 1);
    barrier();
    if (server)
        raise(SIGKILL);
    barrier();
    /* It may have accepted more than it sent, so there is no end of file. */
    REPEAT(round, 2)
        EQ(receive_a_byte(&fd), -1);
    EQ(errno, ECONNRESET);
    CHECK(events(fd, POLLIN, 0) & POLLHUP);
}

static void send_and_leave(int way)
{
    int fd = new_socket(SOCK_STREAM);
    uint8_t *bytes = map_buffer(LEFT_BEHIND);
    fill(bytes, LEFT_BEHIND, 9);
    OK(rconnect(fd, PEER, sizeof peer_address));
    EQ(execl("/nonexistent", "nothing", NULL), -1);
    EQ(rsend(fd, bytes, LEFT_BEHIND, 0), LEFT_BEHIND);
    if (way == 0)
        exit(0);
    if (way == 1)
        _exit(0);
    execlp("true", "true", NULL);
    abort();
}

CASE(a_peer_that_leaves_without_closing_ends_the_stream, EXACT)
{
    int listener = addressed_socket(SOCK_STREAM), status;
    uint8_t *bytes = map_buffer(MIB);
    REPEAT(way, 3) {
        if (client) {
            pid_t child = fork();
            if (child == 0)
                send_and_leave(way);
            CHECK(waitpid(child, &status, 0) == child && status == 0);
        }
        barrier();
        if (server) {
            int fd = raccept(listener, NULL, NULL);
            EQ(rrecv(fd, bytes, MIB, MSG_WAITALL), LEFT_BEHIND);
            FILLED(bytes, LEFT_BEHIND, 9);
            EQ(rrecv(fd, bytes, 1, 0), 0);
        }
    }
}

CASE(mapped_memory_is_written_by_offset, EXACT)
{
    int fd = connection();
    uint8_t *bytes = map_buffer(MIB);
    if (server) {
        EQ(riomap(fd, bytes, 300 * KIB, PROT_WRITE, 0, 1000), 1000);
        FAILS_WITH(riomap(fd, bytes, 1, PROT_WRITE, 0, 0), ENOMEM);
        EQ(rsend(fd, "x", 1, 0), 1);
        EQ(receive_a_byte(&fd), 1);
        PRISTINE(bytes, KIB);
        FILLED(bytes + KIB, 299 * KIB, 5);
        PRISTINE(bytes + 300 * KIB, KIB);
        OK(riounmap(fd, bytes, 300 * KIB));
        FAILS_WITH(riounmap(fd, bytes, 300 * KIB), EINVAL);
    } else {
        EQ(receive_a_byte(&fd), 1);
        fill(bytes, MIB, 5);
        EQ(riowrite(fd, bytes, MIB, 1000 + KIB, 0), 299 * KIB);
        EQ(rsend(fd, "x", 1, 0), 1);
    }
}

CASE(options_are_kept_and_checked, EXACT | SOLO)
{
    int fd = new_socket(SOCK_STREAM);
    set_option(fd, SOL_SOCKET, SO_RCVBUF, 50000);
    EQ(option(fd, SOL_SOCKET, SO_RCVBUF), 100000);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 5);
    EQ(option(fd, IPPROTO_TCP, TCP_NODELAY), 1);
    set_option(fd, SOL_RDMA, RDMA_SQSIZE, 0);
    EQ(option(fd, SOL_RDMA, RDMA_SQSIZE), 16);
    FAILS_WITH(rsetsockopt(fd, SOL_SOCKET, SO_SNDBUF, "", 1), EINVAL);
    FAILS_WITH(rsetsockopt(fd, SOL_SOCKET, SO_MARK, &fd, sizeof fd), ENOTSUP);
    FAILS_WITH(receive_a_byte(&fd), ENOTCONN);
    FAILS_WITH(raccept(fd, NULL, NULL), EINVAL);
}

CASE(datagrams_keep_their_bounds_and_senders, EXACT)
{
    int fd = addressed_socket(SOCK_DGRAM);
    uint8_t *bytes = map_buffer(16 * KIB);
    const size_t lengths[] = {100, 0, 1, 1000, 9000, 500};
    EACH(length, lengths) {
        struct sockaddr_storage from;
        socklen_t from_length = sizeof from;
        fill(bytes, *length, client);
        if (client) {
            EQ(rsendto(fd, bytes, *length, 0, PEER, sizeof peer_address), *length);
            EQ(rrecv(fd, bytes, *length / 2, MSG_PEEK), *length / 2);
        }
        EQ(rrecvfrom(fd, bytes, 16 * KIB, 0, (struct sockaddr *)&from, &from_length), *length);
        FILLED(bytes, *length, server);
        fill(bytes, *length, client);
        if (server)
            EQ(rsendto(fd, bytes, *length, 0, (struct sockaddr *)&from, from_length), *length);
        else
            OK(memcmp(&from, PEER, from_length));
    }
}

CASE(datagrams_use_the_port_of_their_address, PATHS)
{
    union ibv_gid gid;
    OK(ibv_query_gid(device(), 2, 0, &gid));
    memcpy(&((struct sockaddr_in *)&local_address)->sin_addr, gid.raw + 12, 4);
    TELL(local_address);
    HEAR(peer_address);
    int fd = addressed_socket(SOCK_DGRAM);
    if (client)
        OK(rbind(fd, LOCAL, sizeof local_address));
    OK(system("softverbs link down 1 --pid $PPID >/dev/null"));
    barrier();
    REPEAT(round, 3) {
        if (client)
            EQ(rsendto(fd, "x", 1, 0, PEER, sizeof peer_address), 1);
        CHECK(events(fd, POLLIN, LIMIT_MS) & POLLIN);
        EQ(rrecvfrom(fd, &(char){0}, 1, 0, PEER, &(socklen_t){sizeof peer_address}), 1);
        if (server)
            EQ(rsendto(fd, "x", 1, 0, PEER, sizeof peer_address), 1);
    }
}

CASE(the_last_rclose_leaves_nothing, EXACT)
{
    struct holdings before = holdings();
    REPEAT(round, 3) {
        int fd = connection();
        char byte = 0;
        EQ(events(fd, POLLIN, 5), 0); /* sleeps, which takes a descriptor */
        barrier();
        EQ(rsend(fd, "x", 1, 0), 1);
        EQ(rrecv(fd, &byte, 1, 0), 1);
        barrier();
        OK(rclose(fd));
        holds_only(before);
    }
}
