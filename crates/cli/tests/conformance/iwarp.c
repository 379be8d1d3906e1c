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

CASE(only_a_connection_makes_an_rnics_qp_ready, IWARP | SOLO)
{
    EQ(device()->device->node_type, IBV_NODE_RNIC);
    EQ(device()->device->transport_type, IBV_TRANSPORT_IWARP);
    struct end *e = lone_end();
    OK(move_to(e, IBV_QPS_INIT));
    OK(move_to(e, IBV_QPS_RTR));
    CHECK(!has(EXACT) || move_to(e, IBV_QPS_RTS) == EINVAL);
}

/* Each side has a receive posted, which the end of the connection flushes. */
static struct end *doomed(void)
{
    struct end *e = pair();
    works(e);
    post_receive(e, 1, 0, 8);
    barrier();
    return e;
}

static void check_ended(struct end *e, enum ibv_wc_status receive)
{
    CHECK(cm_event(DISCONNECTED).event.id == e->id);
    receive_ends(e, 1, receive);
    OK(rdma_disconnect(e->id));
    no_cm_event();
}

CASE(a_refused_write_raises_events, IWARP | EXACT)
{
    struct end *e = doomed();
    e->peer.rkey ^= 0x100;
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = 8);
    check_ended(e, IBV_WC_WR_FLUSH_ERR);
    async_event(e, IBV_EVENT_QP_ACCESS_ERR, e->qp);
    PRISTINE(e->buf, 8);
}

CASE(a_refused_read_says_why, IWARP | EXACT)
{
    struct end *e = doomed();
    e->peer.rkey ^= 0x100;
    if (client) {
        post(e, IBV_WR_RDMA_READ, .id = 2, .length = 8);
        send_ends(e, 2, IBV_WC_REM_ACCESS_ERR);
    }
    check_ended(e, IBV_WC_WR_FLUSH_ERR);
}

CASE(a_receive_that_is_too_short_says_so, IWARP | EXACT)
{
    struct end *e = doomed();
    if (client)
        perform(e, IBV_WR_SEND, .length = 9);
    check_ended(e, client ? IBV_WC_WR_FLUSH_ERR : IBV_WC_LOC_LEN_ERR);
}

CASE(a_send_has_no_immediate_data, IWARP)
{
    struct end *e = pair();
    CHECK(try_post(e, IBV_WR_SEND_WITH_IMM, .length = 8) > 0);
    works(e);
}

CASE(taking_a_qp_out_of_service_closes_its_connection, IWARP | EXACT)
{
    static const enum ibv_qp_state states[] = {IBV_QPS_SQD, IBV_QPS_ERR};
    EACH(state, states) {
        struct end *e = doomed();
        if (client)
            OK(move_to(e, *state));
        check_ended(e, IBV_WC_WR_FLUSH_ERR);
    }
    struct end *e = doomed();
    if (client)
        destroy_qp(e);
    cm_event(DISCONNECTED);
}

CASE(what_has_completed_arrives_although_the_sender_leaves, IWARP | EXACT)
{
    struct end *e = pair(.size = 8 * MIB);
    fill(e->buf, client ? e->shape.size : 0, 1);
    post_receive(e, 1, 0, e->shape.size);
    barrier();
    if (client) {
        perform(e, IBV_WR_SEND, .length = e->shape.size);
        destroy_ends();
    } else {
        received(e, 1);
        FILLED(e->buf, e->shape.size, 1);
    }
}

CASE(rejecting_or_destroying_a_request_resets, IWARP | EXACT)
{
    REPEAT(rejects, 2) {
        struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
        if (client) {
            OK(rdma_connect(make_end(SHAPE(), id)->id, PARAM()));
            EQ(cm_event(REJECTED).event.status, -ECONNRESET);
            continue;
        }
        id = cm_event(CONNECT_REQUEST).event.id;
        if (rejects)
            OK(rdma_reject(id, NULL, 0));
        OK(rdma_destroy_id(id));
        no_cm_event(); /* the client does not try again with revision 1 */
    }
}

CASE(a_client_that_has_left_is_noticed, IWARP | EXACT)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    struct end *e = make_end(SHAPE(), client ? id : cm_event(CONNECT_REQUEST).event.id);
    if (client)
        OK(rdma_connect(id, PARAM()));
    barrier();
    if (client)
        destroy_ends();
    barrier();
    if (server && !rdma_accept(e->id, PARAM())) {
        cm_event(ESTABLISHED);
        cm_event(DISCONNECTED);
    }
}

CASE(neither_side_reads_deeper_than_the_other_serves, IWARP | EXACT)
{
    struct end *e = cm_pair(PARAM(.responder_resources = client ? 3 : 5, .initiator_depth = 7));
    EQ(query(e).max_rd_atomic, client ? 5 : 3);
    REPEAT(i, 20)
        post(e, IBV_WR_RDMA_READ, .id = i, .length = 30000);
    REPEAT(i, 20)
        sent(e, i);
}

/* The connection moves the QP by itself, so there is no CONNECT_RESPONSE. */
CASE(a_qp_may_be_named_by_its_number, IWARP)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    struct end *e = lone_end();
    if (server)
        id = cm_event(CONNECT_REQUEST).event.id;
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask;
        OK(rdma_init_qp_attr(id, &attr, &mask));
        OK(ibv_modify_qp(e->qp, &attr, mask));
    }
    OK((client ? rdma_connect : rdma_accept)(id, PARAM(.qp_num = e->qp->qp_num)));
    cm_event(ESTABLISHED);
    works(e);
}

CASE(ports_are_those_of_tcp, IWARP | EXACT | SOLO)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(id, LOCAL));
    OK(rdma_listen(id, 1));
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    FAILS_WITH(bind(fd, rdma_get_local_addr(id), sizeof(struct sockaddr_in)), EADDRINUSE);
    FAILS_WITH(rdma_bind_addr(cm_id(RDMA_PS_TCP), rdma_get_local_addr(id)), EADDRINUSE);
    OK(close(fd));
}

/* Each connection has a socket of its own, so nothing in TCP keeps these in order. */
CASE(events_come_in_the_order_of_their_causes, IWARP | EXACT)
{
    struct rdma_cm_id *listener = server ? cm_id(RDMA_PS_TCP) : NULL;
    struct end *ends[60];
    if (server)
        cm_listen(listener);
    /* The client prepares all, so that each request follows the last connection at once. */
    REPEAT(i, COUNT(ends)) {
        if (server && i) {
            uint16_t port = rdma_get_src_port(listener);
            TELL(port);
        } else if (client) {
            struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
            cm_resolve(id);
            ends[i] = make_end(SHAPE(), id);
        }
    }
    REPEAT(i, COUNT(ends)) {
        doing("connection %u", i);
        if (server)
            ends[i] = make_end(SHAPE(), cm_event(CONNECT_REQUEST).event.id);
        OK((client ? rdma_connect : rdma_accept)(ends[i]->id, PARAM()));
        CHECK(cm_event(ESTABLISHED).event.id == ends[i]->id);
        if (i % 2) {
            if (client)
                OK(rdma_disconnect(ends[i]->id));
            CHECK(cm_event(DISCONNECTED).event.id == ends[i]->id);
        }
    }
    barrier();
    if (server)
        OK(rdma_destroy_id(listener));
}
