/* An object that is destroyed frees its memory, whatever timer or table has known it. */
#include "suite.h"

#include <limits.h>
#include <malloc.h>
#include <sys/param.h>

#define STRETCHES 4
#define ROUNDS 500
/* Tables of a fixed size fill up meanwhile, but a QP alone takes 2 KiB. */
#define ALLOWANCE (ROUNDS * 64)

static size_t heap_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* A buffer that is made once may fall in any stretch of rounds, but a leak shows in all. */
static void check_no_growth(void (*round)(void *), void *argument)
{
    ssize_t least = SSIZE_MAX;
    REPEAT(stretch, STRETCHES) {
        size_t before = heap_in_use();
        REPEAT(i, ROUNDS)
            round(argument);
        least = MIN(least, (ssize_t)(heap_in_use() - before));
    }
    if (least > ALLOWANCE)
        FAIL("the heap grows by %zd bytes in each round", least / ROUNDS);
}

/* A time-out of 31 is more than two hours. */
static void use_everything_once(void *unused)
{
    struct end *e = pair(.timeout = 31, .channel = true, .srq = true);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    post_receive(e, 1, 0, 0);
    barrier();
    client ? perform(e, IBV_WR_SEND) : received(e, 1);
    barrier();
    destroy_ends();
}

CASE(queues_come_and_go, EXACT | MANUAL)
{
    check_no_growth(use_everything_once, NULL);
}

static void send_to_self(void *unused)
{
    struct end *e = lone_end(.timeout = 31);
    raise_to(e, IBV_QPS_RTS);
    post(e, IBV_WR_SEND);
    destroy_ends();
}

CASE(qps_come_and_go_while_faults_hold_their_packets, EXACT | MANUAL)
{
    inject(true, "delay=1h");
    check_no_growth(send_to_self, NULL);
}

static void reconnect(void *end)
{
    struct end *e = end;
    REPEAT(i, 4) {
        OK(move_to(e, IBV_QPS_RESET));
        raise_to(e, IBV_QPS_RTS);
        post(e, IBV_WR_SEND);
    }
}

CASE(a_qp_is_connected_again_and_again, EXACT | MANUAL)
{
    check_no_growth(reconnect, lone_end(.timeout = 31));
}

static void send_to_stopped_peer(void *peer)
{
    struct end *e = lone_end(.timeout = 31);
    e->peer = *(struct card *)peer;
    raise_to(e, IBV_QPS_RTS);
    post(e, IBV_WR_SEND);
    destroy_ends();
}

CASE(qps_come_and_go_while_their_peer_is_stopped, EXACT | MANUAL)
{
    struct card peer = pair()->peer;
    if (server)
        return freeze();
    barrier();
    check_no_growth(send_to_stopped_peer, &peer);
    barrier();
}

static void connect_once(void *listener)
{
    struct rdma_cm_id *id = listener;
    if (server) {
        uint16_t port = rdma_get_src_port(id);
        TELL(port);
    } else {
        cm_resolve(id = cm_id(RDMA_PS_TCP));
    }
    cm_join(id, SHAPE(), PARAM());
    if (server)
        cm_event(DISCONNECTED);
    destroy_ends();
}

/* The IB CM keeps a closed connection for a second, so the heap would show only their rate. */
CASE(connections_come_and_go, EXACT | IWARP)
{
    struct rdma_cm_id *listener = cm_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(listener, LOCAL));
    OK(rdma_listen(listener, 1));
    check_no_growth(connect_once, listener);
}
