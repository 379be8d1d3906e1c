/* Shared receive queues. */
#include "suite.h"

static struct ibv_srq_attr attributes(struct end *e)
{
    struct ibv_srq_attr attr;
    OK(ibv_query_srq(e->srq, &attr));
    return attr;
}

static int set_limit(struct end *e, uint32_t limit)
{
    return ibv_modify_srq(e->srq, &(struct ibv_srq_attr){.srq_limit = limit}, IBV_SRQ_LIMIT);
}

static void check_shared(enum ibv_qp_type type)
{
    const size_t header = type == IBV_QPT_UD ? GRH_SIZE : 0;
    struct end *a = pair(.type = type, .srq = true), *b = pair(.type = type, .beside = a);
    REPEAT(i, 6)
        post_receive(a, i, i * KIB, KIB);
    REPEAT(i, 6) {
        struct end *e = i % 2 ? a : b;
        barrier();
        if (client) {
            fill(e->buf, 900, i);
            perform(e, IBV_WR_SEND, .length = 900);
        } else {
            EQ(received(e, i).qp_num, e->qp->qp_num);
            FILLED(e->buf + i * KIB + header, 900, i);
        }
    }
}

CASE(rc_qps_share_receives, ANY) { check_shared(IBV_QPT_RC); }
CASE(ud_qps_share_receives, UD) { check_shared(IBV_QPT_UD); }

CASE(interleaved_messages_stay_whole, ANY)
{
    const size_t length = 200 * KIB;
    struct end *a = pair(.srq = true, .size = 4 * length), *b = pair(.beside = a);
    REPEAT(i, 4)
        server ? post_receive(a, i, i * length, length) : fill(a->buf + i * length, length, i % 2);
    barrier();
    REPEAT(i, client ? 4 : 0)
        post(i % 2 ? b : a, IBV_WR_SEND, .at = i * length, .length = length);
    REPEAT(i, 4) {
        struct ibv_wc wc = next_completion(HERE, client ? a->send_cq : a->recv_cq);
        OK(wc.status);
        if (server)
            FILLED(a->buf + wc.wr_id * length, length, wc.qp_num == b->qp->qp_num);
    }
}

CASE(an_empty_srq_makes_the_sender_wait, RNR)
{
    struct end *e = pair(.srq = true);
    if (client) {
        post(e, IBV_WR_SEND, .id = 1);
        stays_empty(e->send_cq);
    }
    barrier();
    post_receive(e, 1, 0, 0);
    client ? sent(e, 1) : received(e, 1);
}

CASE(the_limit_fires_once_below_it, ANY)
{
    struct end *e = pair(.srq = true);
    REPEAT(i, 5)
        post_receive(e, i, 0, 0);
    OK(set_limit(e, 3));
    EQ(attributes(e).srq_limit, 3);
    REPEAT(i, 5) {
        doing("message %u", i);
        barrier();
        if (client) {
            perform(e, IBV_WR_SEND);
            continue;
        }
        received(e, i);
        if (i == 2)
            async_event(e, IBV_EVENT_SRQ_LIMIT_REACHED, e->srq);
        no_async_event(e);
        EQ(attributes(e).srq_limit, i < 2 ? 3 : 0);
    }
}

CASE(a_failed_qp_leaves_the_receives_posted, MANUAL | EXACT)
{
    struct end *failed = pair(.srq = true), *e = pair(.beside = failed);
    post_receive(e, 1, 0, 0);
    OK(move_to(failed, IBV_QPS_ERR));
    async_event(failed, IBV_EVENT_QP_LAST_WQE_REACHED, failed->qp);
    OK(move_to(failed, IBV_QPS_ERR));
    no_async_event(failed);
    stays_empty(e->recv_cq);
    barrier();
    client ? perform(e, IBV_WR_SEND) : received(e, 1);
}

CASE(an_attached_qp_has_no_receive_queue, SOLO | MANUAL | EXACT)
{
    struct end *e = lone_end(.srq = true);
    raise_to(e, IBV_QPS_INIT);
    struct ibv_recv_wr wr = {0}, *bad;
    EQ(ibv_post_recv(e->qp, &wr, &bad), EINVAL);

    struct ibv_qp_init_attr attr = {
        .send_cq = e->send_cq,
        .recv_cq = e->recv_cq,
        .srq = e->srq,
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 1, .max_recv_wr = INT32_MAX, .max_recv_sge = INT32_MAX},
    };
    OK(ibv_destroy_qp(MADE(ibv_create_qp(e->pd, &attr))));
}

CASE(limits_are_enforced, SOLO)
{
    struct end *e = lone_end(.srq = true, .depth = 5);
    struct ibv_srq_attr granted = attributes(e);
    CHECK(granted.max_wr >= 5 && granted.max_sge >= e->shape.sge);
    EQ(set_limit(e, granted.max_wr + 1), EINVAL);
    REPEAT(i, granted.max_wr)
        post_receive(e, i, 0, 8);
    EQ(try_receive(e, 99, 0, 8), ENOMEM);

    struct ibv_device_attr limits;
    OK(ibv_query_device(device(), &limits));
    const struct ibv_srq_attr bad[] = {
        {0, 1, 0}, {limits.max_srq_wr + 1, 1, 0}, {1, limits.max_srq_sge + 1, 0}};
    EACH(attr, bad)
        NULL_WITH(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = *attr}), EINVAL);
}
