/* Where iWARP differs: a request may complete early, and any error ends the connection. */
#include "suite.h"

/* The client's `work` must close the connection without touching the server's memory. */
static void check_terminated(struct end *e, struct work work)
{
    if (client) {
        fill(e->buf, work.length, 1);
        post_receive(e, 1, 0, 0);
        OK(post_work(e, work));
        enum ibv_wc_status status = next_completion(HERE, e->send_cq).status;
        CHECK(status != IBV_WC_SUCCESS || work.opcode != IBV_WR_RDMA_READ);
        receive_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
    }
    CHECK(cm_event(DISCONNECTED).event.id == e->id);
    if (server)
        PRISTINE(e->buf, e->shape.size);
    barrier();
}

static const struct work one_sided[] = {
    {IBV_WR_RDMA_WRITE, .length = 100},
    {IBV_WR_RDMA_READ, .length = 100},
};

CASE(a_wrong_key_terminates, IWARP)
{
    EACH(work, one_sided) {
        struct end *e = pair();
        e->peer.rkey ^= 0x100;
        check_terminated(e, *work);
    }
}

CASE(a_range_past_the_region_terminates, IWARP)
{
    EACH(work, one_sided) {
        struct end *e = pair();
        e->peer.address += e->shape.size - 99;
        check_terminated(e, *work);
    }
}

CASE(a_region_without_the_right_terminates, IWARP)
{
    EACH(work, one_sided) {
        struct end *e = pair();
        struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, e->buf, 100, IBV_ACCESS_LOCAL_WRITE));
        advertise(e, mr);
        check_terminated(e, *work);
        OK(ibv_dereg_mr(mr));
    }
}

CASE(a_send_without_a_receive_terminates, IWARP)
{
    check_terminated(pair(), (struct work){IBV_WR_SEND, .length = 100});
}

CASE(a_send_longer_than_its_receive_terminates, IWARP)
{
    struct end *e = pair();
    if (server)
        post_receive(e, 1, 0, 0);
    barrier();
    check_terminated(e, (struct work){IBV_WR_SEND, .length = 100});
    CHECK(client || next_completion(HERE, e->recv_cq).status != IBV_WC_SUCCESS);
}

CASE(a_termination_spares_other_connections, IWARP)
{
    struct end *other = pair();
    check_terminated(pair(), (struct work){IBV_WR_SEND, .length = 100});
    works(other);
}

CASE(a_closed_port_refuses, IWARP)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (server)
        OK(rdma_destroy_id(id));
    barrier();
    if (server)
        return;
    /* Adapters report it as an event, and siw from the call. */
    if (rdma_connect(make_end(SHAPE(), id)->id, PARAM()))
        EQ(errno, ECONNREFUSED);
    else
        EQ(cm_event(REJECTED).event.status, -ECONNREFUSED);
}

CASE(only_rc_qps_exist, IWARP | SOLO)
{
    struct end *e = lone_end();
    struct ibv_qp_init_attr attr = {.send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = e->cap};
    for (attr.qp_type = IBV_QPT_UC; attr.qp_type <= IBV_QPT_UD; attr.qp_type++)
        NULL_WITH(ibv_create_qp(e->pd, &attr), EOPNOTSUPP);
}
