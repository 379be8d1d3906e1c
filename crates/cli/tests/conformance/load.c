/* Overload slows senders down and fails no one, even with the smallest buffers that Linux defaults to. */
#include "suite.h"

#include <signal.h>

#define OLD_DEFAULT_BUFFER 212992

/* Gives this process's UDP sockets what net.core.rmem_max and wmem_max used to allow. */
static void shrink_buffers(void)
{
    const int size = OLD_DEFAULT_BUFFER;
    for (int fd = 3, protocol; fd < 256; fd++) {
        if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}) ||
            protocol != IPPROTO_UDP)
            continue;
        OK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size));
        OK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size));
    }
}

/* With no time-out, one lost packet would stop its QP for good. */
static void check_many_qps(enum ibv_wr_opcode opcode)
{
    enum { QPS = 300, LENGTH = 16 * KIB };
    struct end *ends[QPS];
    REPEAT(i, QPS)
        ends[i] = pair(.beside = i ? ends[0] : NULL, .cq_size = QPS, .depth = 1, .timeout = 0);
    shrink_buffers();
    barrier();
    if (server)
        freeze();
    else
        barrier();
    REPEAT(i, client ? QPS : 0)
        post(ends[i], opcode, .length = LENGTH);
    if (client)
        barrier();
    REPEAT(i, client ? QPS : 0)
        EQ(next_completion(HERE, ends[0]->send_cq).status, IBV_WC_SUCCESS);
    barrier();
}

CASE(many_qps_write_with_no_time_out, MANUAL | EXACT) { check_many_qps(IBV_WR_RDMA_WRITE); }

CASE(many_qps_read_with_no_time_out, MANUAL | EXACT) { check_many_qps(IBV_WR_RDMA_READ); }

/* The tests also run it on a link with a finite rate, where the socket's send buffer fills. */
CASE(long_messages_go_both_ways_with_no_time_out, MANUAL | EXACT)
{
    const size_t length = 4 * MIB;
    struct end *e = pair(.size = 2 * length, .timeout = 0);
    shrink_buffers();
    if (client) {
        fill(e->buf, length, 1);
        perform(e, IBV_WR_RDMA_WRITE, .length = length);
        perform(e, IBV_WR_RDMA_READ, .at = length, .length = length);
        FILLED(e->buf + length, length, 1);
    }
    barrier();
}

/* On the wire it lends pages to the kernel, and gives their descriptors back once it has ended. */
static void check_long_stream(void)
{
    enum { ROUNDS = 8, PIECES = 4 };
    const size_t length = 3 * MIB + 12, piece = length / PIECES;
    struct end *e = pair(.size = 2 * length);
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = MIB);
    barrier();
    const unsigned descriptors = holdings().descriptors;
    barrier();
    REPEAT(round, client ? ROUNDS : 0) {
        fill(e->buf, length, round);
        REPEAT(i, PIECES)
            post(e, IBV_WR_RDMA_WRITE, .id = i, .at = i * piece, .to = i * piece, .length = piece);
        post(e, IBV_WR_RDMA_READ, .id = PIECES, .at = length, .length = length);
        REPEAT(i, PIECES + 1)
            sent(e, i);
        FILLED(e->buf + length, length, round);
    }
    barrier();
    UNTIL(has(SHM) || holdings().descriptors <= descriptors);
    barrier();
}

CASE(a_long_stream_arrives_intact, EXACT) { check_long_stream(); }

CASE(a_long_stream_arrives_intact_over_ipv6, MANUAL | EXACT | IPV6)
{
    use_ipv6();
    check_long_stream();
}

CASE(a_long_stream_outlasts_lost_packets, MANUAL | EXACT)
{
    inject(true, "loss=1%,dir=both");
    check_long_stream();
}

CASE(a_long_uc_message_arrives, UC | EXACT)
{
    const size_t length = 8 * MIB;
    struct end *e = pair(.type = IBV_QPT_UC, .size = length);
    shrink_buffers();
    if (server)
        post_receive(e, 1, 0, length);
    else
        fill(e->buf, length, 1);
    barrier();
    if (client) {
        perform(e, IBV_WR_SEND, .length = length);
    } else {
        EQ(received(e, 1).byte_len, length);
        FILLED(e->buf, length, 1);
    }
    barrier();
}

CASE(a_burst_of_datagrams_arrives, UD | EXACT)
{
    enum { DATAGRAMS = 2000 };
    struct end *e = pair(.type = IBV_QPT_UD, .depth = DATAGRAMS, .cq_size = DATAGRAMS);
    shrink_buffers();
    REPEAT(i, server ? DATAGRAMS : 0)
        post_receive(e, i, 0, GRH_SIZE + KIB);
    barrier();
    REPEAT(i, client ? DATAGRAMS : 0)
        post(e, IBV_WR_SEND, .id = i, .length = KIB - i % 2 * 8);
    REPEAT(i, DATAGRAMS)
        client ? sent(e, i) : received(e, i);
    barrier();
}

/* The wait is the subject: it is three times what a peer that does not answer would get. */
CASE(a_stopped_peer_is_not_dead, MANUAL | EXACT)
{
    OK(setenv("SOFTVERBS_PATIENCE", "0.7", 1));
    struct end *e = pair(HASTY);
    if (server) {
        freeze();
    } else {
        barrier();
        post(e, IBV_WR_SEND, .id = 1, .length = 64);
        sleep_ms(2100);
        stays_empty(e->send_cq);
        barrier();
        sent(e, 1);
    }
    if (server) {
        post_receive(e, 1, 0, 64);
        received(e, 1);
    }
    barrier();
}

/* Posts that have been gathered must leave although the program makes no further call. */
static void check_stream_arrives(struct end *e, size_t header)
{
    enum { POSTS = 30 };
    REPEAT(round, 3) {
        REPEAT(i, server ? POSTS : 0)
            post_receive(e, i, 0, header + 8);
        barrier();
        REPEAT(i, client ? POSTS : 0)
            post(e, IBV_WR_SEND, .id = i, .length = 8);
        REPEAT(i, server ? POSTS : 0)
            received(e, i);
        barrier();
        REPEAT(i, client ? POSTS : 0)
            sent(e, i);
    }
}

CASE(a_stream_does_not_wait_for_its_program, ANY) { check_stream_arrives(pair(), 0); }

CASE(a_stream_of_datagrams_does_not_wait_for_its_program, UD)
{
    check_stream_arrives(pair(.type = IBV_QPT_UD), GRH_SIZE);
}

/* The server is stopped while the requests come, and again while the client dies. */
CASE(a_storm_of_connections_loses_no_event, IB_CM | EXACT)
{
    enum { CONNECTIONS = 600 };
    struct rdma_cm_id *ids[CONNECTIONS], *listener = NULL;
    struct end *first = NULL;
    if (client) {
        become_mortal();
    } else {
        OK(rdma_bind_addr(listener = cm_id(RDMA_PS_TCP), LOCAL));
        OK(rdma_listen(listener, CONNECTIONS));
    }
    REPEAT(i, CONNECTIONS) {
        if (client) {
            cm_resolve(ids[i] = cm_id(RDMA_PS_TCP));
        } else {
            uint16_t port = rdma_get_src_port(listener);
            TELL(port);
        }
    }
    server ? freeze() : barrier();
    REPEAT(i, client ? CONNECTIONS : 0) {
        struct end *e = make_end(SHAPE(.beside = first, .depth = 1), ids[i]);
        first = first ?: e;
        OK(rdma_connect(ids[i], PARAM()));
    }
    if (client)
        barrier();
    for (unsigned established = 0; established < CONNECTIONS;) {
        struct rdma_cm_event *event;
        CHECK(readable(cm_channel()->fd, TIME_LIMIT * 1000));
        OK(rdma_get_cm_event(cm_channel(), &event));
        if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            struct end *e = make_end(SHAPE(.beside = first, .depth = 1), event->id);
            first = first ?: e;
            OK(rdma_accept(event->id, PARAM()));
        } else {
            EQ(event->event, RDMA_CM_EVENT_ESTABLISHED);
            established++;
        }
        OK(rdma_ack_cm_event(event));
    }
    if (client) {
        barrier();
        raise(SIGKILL);
    }
    freeze();
    REPEAT(i, CONNECTIONS)
        cm_event(DISCONNECTED);
    OK(rdma_destroy_id(listener));
}
