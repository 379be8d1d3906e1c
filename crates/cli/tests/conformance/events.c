/* Completion channels and the descriptor for asynchronous events. */
#include "suite.h"

static int get_cq_event(void *e)
{
    struct ibv_cq *cq;
    void *context;
    return ibv_get_cq_event(((struct end *)e)->channel, &cq, &context);
}

static int get_async_event(void *e)
{
    struct ibv_async_event event;
    return ibv_get_async_event(((struct end *)e)->pd->context, &event);
}

static void expect_notice(WHERE, struct end *e, struct ibv_cq *expected)
{
    struct ibv_cq *cq;
    void *context;
    if (!readable(e->channel->fd, TIME_LIMIT * 1000))
        fail_at(file, line, "timed out waiting for a completion event");
    OK(ibv_get_cq_event(e->channel, &cq, &context));
    CHECK(cq == expected && context == cq->cq_context);
    ibv_ack_cq_events(cq, 1);
}

#define notified(e, cq) expect_notice(HERE, e, cq)
#define not_notified(e) CHECK(!readable((e)->channel->fd, QUIET_MS))

/* The client sends one message once the server is ready; the server does not poll for it. */
static void deliver(struct end *e, enum ibv_wr_opcode opcode, unsigned flags)
{
    if (server)
        post_receive(e, 1, 0, 3000);
    barrier();
    if (client)
        perform(e, opcode, .length = 3000, .flags = flags);
    barrier();
}

CASE(arming_gives_one_event, ANY)
{
    struct end *e = pair(.channel = true);
    deliver(e, IBV_WR_SEND, 0);
    not_notified(e);
    if (server)
        received(e, 1);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    deliver(e, IBV_WR_SEND, 0);
    deliver(e, IBV_WR_SEND, 0);
    if (server)
        notified(e, e->recv_cq);
    not_notified(e);
}

CASE(two_cqs_share_a_channel, ANY)
{
    struct end *e = pair(.channel = true);
    OK(ibv_req_notify_cq(e->send_cq, 0));
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    post_receive(e, 1, 0, 0);
    REPEAT(turn, 2) {
        barrier();
        bool sender = turn == server;
        if (sender)
            post(e, IBV_WR_SEND);
        notified(e, sender ? e->send_cq : e->recv_cq);
    }
}

static void check_solicited(enum ibv_wr_opcode opcode)
{
    struct end *e = pair(.channel = true);
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    OK(ibv_req_notify_cq(e->send_cq, 1));
    deliver(e, opcode, 0);
    not_notified(e);
    deliver(e, opcode, IBV_SEND_SOLICITED);
    if (server)
        notified(e, e->recv_cq);
    not_notified(e);
}

CASE(only_a_solicited_send_notifies, ANY) { check_solicited(IBV_WR_SEND); }
CASE(only_a_solicited_write_notifies, WRITE_IMM) { check_solicited(IBV_WR_RDMA_WRITE_WITH_IMM); }

CASE(arming_for_solicited_does_not_narrow, ANY)
{
    struct end *e = pair(.channel = true);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    deliver(e, IBV_WR_SEND, 0);
    if (server)
        notified(e, e->recv_cq);
}

CASE(an_error_counts_as_solicited, EXACT)
{
    struct end *e = pair(.channel = true);
    post_receive(e, 1, 0, 8);
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    barrier();
    OK(move_to(e, IBV_QPS_ERR));
    notified(e, e->recv_cq);
}

/* Arm, poll, sleep: the loop that hangs if a wake-up is ever lost. */
static void sleep_until_received(struct end *e)
{
    struct ibv_wc wc;
    for (;; notified(e, e->recv_cq)) {
        OK(ibv_req_notify_cq(e->recv_cq, 0));
        if (ibv_poll_cq(e->recv_cq, 1, &wc))
            return OK(wc.status);
    }
}

CASE(no_wake_up_is_lost, ANY)
{
    struct end *e = pair(.channel = true);
    post_receive(e, 1, 0, 8);
    barrier();
    REPEAT(round, 1000) {
        if (client)
            perform(e, IBV_WR_SEND, .at = 8, .length = 8);
        sleep_until_received(e);
        post_receive(e, 1, 0, 8);
        if (server)
            perform(e, IBV_WR_SEND, .at = 8, .length = 8);
    }
}

CASE(nonblocking_descriptors_give_eagain, SOLO)
{
    struct end *e = lone_end(.channel = true);
    set_nonblocking(e->channel->fd);
    set_nonblocking(device()->async_fd);
    FAILS_WITH(get_cq_event(e), EAGAIN);
    FAILS_WITH(get_async_event(e), EAGAIN);
}

CASE(a_signal_interrupts_a_wait, SOLO)
{
    struct end *e = lone_end(.channel = true);
    check_interruptible(get_cq_event, e);
    check_interruptible(get_async_event, e);
}

CASE(a_cancelled_waiter_leaves_the_channel_usable, ANY)
{
    struct end *e = pair(.channel = true);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    check_cancellable(get_cq_event, e);
    check_cancellable(get_async_event, e);
    works(e);
    notified(e, e->recv_cq);
}

static int destroy_cq(void *cq) { return ibv_destroy_cq(cq); }
static void ack_cq_event(void *cq) { ibv_ack_cq_events(cq, 1); }

/* An end whose QP has failed and is gone, leaving one event on the channel. */
static struct end *with_unread_cq_event(void)
{
    struct end *e = lone_end(.channel = true);
    raise_to(e, IBV_QPS_RTS);
    post_receive(e, 1, 0, 8);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    OK(move_to(e, IBV_QPS_ERR));
    CHECK(readable(e->channel->fd, TIME_LIMIT * 1000));
    destroy_qp(e);
    return e;
}

CASE(destroying_a_cq_waits_for_acknowledgements, SOLO | MANUAL)
{
    struct end *e = with_unread_cq_event();
    OK(get_cq_event(e));
    check_waits_for_ack(destroy_cq, e->recv_cq, ack_cq_event, e->recv_cq);
    e->recv_cq = NULL;
}

CASE(destroying_a_cq_withdraws_unread_events, SOLO | MANUAL)
{
    struct end *e = with_unread_cq_event();
    OK(ibv_destroy_cq(e->recv_cq));
    e->recv_cq = NULL;
    not_notified(e);
}

static int destroy_bare_qp(void *qp) { return ibv_destroy_qp(qp); }
static void ack_async_event(void *event) { ibv_ack_async_event(event); }

static struct end *with_unread_qp_event(void)
{
    struct end *e = lone_end(.srq = true);
    raise_to(e, IBV_QPS_RTS);
    OK(move_to(e, IBV_QPS_ERR));
    CHECK(readable(device()->async_fd, TIME_LIMIT * 1000));
    return e;
}

CASE(destroying_a_qp_waits_for_acknowledgements, SOLO | MANUAL | EXACT)
{
    struct end *e = with_unread_qp_event();
    struct ibv_async_event event;
    OK(ibv_get_async_event(device(), &event));
    check_waits_for_ack(destroy_bare_qp, e->qp, ack_async_event, &event);
    e->qp = NULL;
}

CASE(destroying_a_qp_withdraws_unread_events, SOLO | MANUAL | EXACT)
{
    struct end *e = with_unread_qp_event();
    destroy_qp(e);
    no_async_event(e);
}

static int moderate(struct ibv_cq *cq, uint16_t count, uint16_t microseconds)
{
    return ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {count, microseconds}});
}

CASE(a_moderated_event_waits_for_its_count_or_its_period, EXACT | SOLO | MANUAL)
{
    struct end *e = lone_end(.channel = true);
    struct ibv_device_attr_ex attr;
    OK(ibv_query_device_ex(device(), NULL, &attr));
    const uint16_t period = attr.cq_mod_caps.max_cq_period;
    CHECK(period > 0 && attr.cq_mod_caps.max_cq_count > 3);
    EQ(ibv_modify_cq(e->recv_cq, &(struct ibv_modify_cq_attr){0}), EINVAL);
    EQ(ibv_modify_cq(e->recv_cq, &(struct ibv_modify_cq_attr){2}), EOPNOTSUPP);
    raise_to(e, IBV_QPS_INIT);
    /* A receive that is posted in this state completes at once. */
    OK(move_to(e, IBV_QPS_ERR));
    OK(moderate(e->recv_cq, 3, period));
    for (unsigned count = 1; count <= 3; count++) {
        OK(ibv_req_notify_cq(e->recv_cq, 0));
        double start = now();
        REPEAT(i, count)
            post_receive(e, 0, 0, 8);
        CHECK(count < 3 || readable(e->channel->fd, 0));
        notified(e, e->recv_cq);
        CHECK(count == 3 || now() - start >= period / 1e6);
    }
    not_notified(e);
    OK(moderate(e->recv_cq, 0, 0));
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    post_receive(e, 0, 0, 8);
    CHECK(readable(e->channel->fd, 0));
    notified(e, e->recv_cq);
}
