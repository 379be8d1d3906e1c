/* The QP state table, and pairs that are connected wrongly. */
#include "suite.h"

#define PATH_OPTIONS (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)

/* What the step up to `state` may carry besides its required attributes. */
static int optional_for(enum ibv_qp_type type, enum ibv_qp_state state)
{
    int rights = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    switch (state) {
    case IBV_QPS_RTR: return rights | IBV_QP_PKEY_INDEX;
    case IBV_QPS_RTS:
        return rights | IBV_QP_CUR_STATE | (type == IBV_QPT_RC ? IBV_QP_MIN_RNR_TIMER : 0);
    default: return 0;
    }
}

/* Flips each bit of each step's mask: only an optional one may be added, and none left out. */
static void check_masks(enum ibv_qp_type type)
{
    struct end *e = lone_end(.type = type);
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
            if (bit & PATH_OPTIONS)
                continue;
            doing("to state %d, flipping mask bit %#x", state, bit);
            OK(move_to(e, IBV_QPS_RESET));
            raise_to(e, state - 1);
            struct ibv_qp_attr attr;
            int mask = step_to(e, state, &attr);
            attr.cur_qp_state = state - 1;
            bool allowed = bit & optional_for(type, state);
            EQ(ibv_modify_qp(e->qp, &attr, mask ^ bit), allowed ? 0 : EINVAL);
            EQ(state_of(e), allowed ? state : state - 1);
        }
    }
}

CASE(rc_masks, SOLO | MANUAL) { check_masks(IBV_QPT_RC); }
CASE(uc_masks, SOLO | UC) { check_masks(IBV_QPT_UC); }
CASE(ud_masks, SOLO | UD) { check_masks(IBV_QPT_UD); }

static void enter(struct end *e, enum ibv_qp_state state)
{
    OK(move_to(e, IBV_QPS_RESET));
    raise_to(e, state < IBV_QPS_RTS ? state : IBV_QPS_RTS);
    if (state > IBV_QPS_RTS)
        OK(move_to(e, state));
}

CASE(only_listed_transitions_exist, SOLO | MANUAL | EXACT)
{
    /* Columns: to RESET, INIT, RTR, RTS, SQD, SQE, ERR. No program can ask for SQE. */
    static const char *const table[] = {
        [IBV_QPS_RESET] = "yy.....", [IBV_QPS_INIT] = "yyy...y", [IBV_QPS_RTR] = "y..y..y",
        [IBV_QPS_RTS] = "y..yy.y",   [IBV_QPS_SQD] = "y..yy.y",  [IBV_QPS_ERR] = "y.....y",
    };
    struct end *e = lone_end();
    REPEAT(from, COUNT(table)) {
        REPEAT(to, table[from] ? COUNT(table) : 0) {
            doing("from state %u to %u", from, to);
            enter(e, from);
            struct ibv_qp_attr attr;
            int mask = step_to(e, to, &attr);
            bool allowed = table[from][to] == 'y';
            if (allowed && from >= to)
                mask = IBV_QP_STATE;
            EQ(ibv_modify_qp(e->qp, &attr, mask), allowed ? 0 : EINVAL);
            EQ(state_of(e), allowed ? to : from);
            EQ(e->qp->state, allowed ? to : from);
        }
    }
}

#define REFUSES(state, field, value)                                                               \
    do {                                                                                           \
        struct ibv_qp_attr attr;                                                                   \
        doing(#field " = " #value);                                                                \
        raise_to(e, (state)-1);                                                                    \
        int mask = step_to(e, state, &attr);                                                       \
        attr.field = value;                                                                        \
        EQ(ibv_modify_qp(e->qp, &attr, mask), EINVAL);                                             \
        EQ(state_of(e), (state)-1);                                                                \
    } while (0)

CASE(bad_values_change_nothing, SOLO | MANUAL | EXACT)
{
    struct end *e = lone_end();
    struct ibv_device_attr limits;
    OK(ibv_query_device(device(), &limits));
    REFUSES(IBV_QPS_INIT, port_num, 0);
    REFUSES(IBV_QPS_INIT, port_num, 2);
    REFUSES(IBV_QPS_INIT, pkey_index, 0x7FFF);
    REFUSES(IBV_QPS_RTR, path_mtu, 0);
    REFUSES(IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1);
    REFUSES(IBV_QPS_RTR, ah_attr.port_num, 2);
    REFUSES(IBV_QPS_RTR, max_dest_rd_atomic, limits.max_qp_rd_atom + 1);
    EQ(query(e).dest_qp_num, 0);
    REFUSES(IBV_QPS_RTS, timeout, 32);
    REFUSES(IBV_QPS_RTS, max_rd_atomic, limits.max_qp_init_rd_atom + 1);
    EQ(query(e).sq_psn, 0);
    raise_to(e, IBV_QPS_RTS);
}

CASE(query_returns_what_was_set, SOLO | MANUAL)
{
    struct end *e =
        lone_end(.psn = 0x7F654321, .mtu = IBV_MTU_512, .timeout = 15, .retry = 5, .rnr_retry = 4,
                 .rnr_timer = 9, .reads_out = 2, .reads_in = 8, .access = IBV_ACCESS_REMOTE_READ);
    raise_to(e, IBV_QPS_RTS);
    struct ibv_qp_attr attr = query(e);
    EQ(attr.sq_psn, 0x654321); /* a wide PSN is masked, not refused */
    EQ(attr.rq_psn, 0x654321);
    EQ(attr.path_mtu, IBV_MTU_512);
    EQ(attr.dest_qp_num, e->peer.qpn);
    EQ(attr.qp_access_flags, IBV_ACCESS_REMOTE_READ);
    CHECK(attr.timeout == 15 && attr.retry_cnt == 5 && attr.rnr_retry == 4);
    CHECK(attr.min_rnr_timer == 9 && attr.max_rd_atomic == 2 && attr.max_dest_rd_atomic == 8);
    CHECK(attr.port_num == 1 && attr.ah_attr.dlid == e->peer.lid);
    EQ(attr.ah_attr.is_global, has(ROCE));
    if (has(ROCE)) {
        EQ(attr.ah_attr.grh.hop_limit, 64);
        EQ(attr.ah_attr.grh.sgid_index, gid_index());
        OK(memcmp(&attr.ah_attr.grh.dgid, &e->peer.gid, sizeof e->peer.gid));
    }

    attr.min_rnr_timer = 3; /* without IBV_QP_STATE, the QP stays where it is */
    OK(ibv_modify_qp(e->qp, &attr, IBV_QP_MIN_RNR_TIMER));
    CHECK(query(e).min_rnr_timer == 3 && state_of(e) == IBV_QPS_RTS);
}

CASE(posting_too_early_fails_at_once, SOLO | MANUAL | EXACT)
{
    struct end *e = lone_end();
    EQ(try_receive(e, 1, 0, 8), EINVAL);
    for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
        raise_to(e, state);
        EQ(try_post(e, IBV_WR_SEND), EINVAL);
    }
    stays_empty(e->send_cq);
}

CASE(a_qp_can_connect_to_itself, SOLO | MANUAL)
{
    struct end *e = lone_end();
    raise_to(e, IBV_QPS_RTS);
    fill(e->buf, 5000, 1);
    post_receive(e, 1, 8 * KIB, 5000);
    perform(e, IBV_WR_SEND, .length = 5000);
    received(e, 1);
    perform(e, IBV_WR_RDMA_WRITE, .at = 8 * KIB, .to = 16 * KIB, .length = 5000);
    perform(e, IBV_WR_RDMA_READ, .at = 24 * KIB, .to = 16 * KIB, .length = 5000);
    FILLED(e->buf + 24 * KIB, 5000, 1);
}

CASE(a_local_peer_needs_no_gid, SHM)
{
    struct end *e = lone_end();
    swap_cards(e);
    e->peer.gid = (union ibv_gid){0};
    raise_to(e, IBV_QPS_RTS);
    works(e);
}

CASE(rtr_serves_requests_with_receives_from_init, MANUAL)
{
    struct end *e = lone_end();
    swap_cards(e);
    raise_to(e, IBV_QPS_INIT);
    post_receive(e, 1, 0, 8);
    raise_to(e, client ? IBV_QPS_RTS : IBV_QPS_RTR);
    barrier();
    if (client) {
        perform(e, IBV_WR_SEND, .length = 8);
        perform(e, IBV_WR_RDMA_READ, .length = 8);
    } else {
        received(e, 1);
    }
}

CASE(the_first_packet_in_rtr_raises_comm_est, MANUAL | EXACT)
{
    struct end *e = lone_end();
    swap_cards(e);
    raise_to(e, client ? IBV_QPS_RTS : IBV_QPS_RTR);
    barrier();
    REPEAT(i, client ? 2 : 0)
        perform(e, IBV_WR_RDMA_WRITE, .length = 8);
    barrier();
    if (server)
        async_event(e, IBV_EVENT_COMM_EST, e->qp);
    no_async_event(e);
}

CASE(a_request_waits_for_a_late_responder, MANUAL)
{
    struct end *e = lone_end(.timeout = 16);
    swap_cards(e);
    raise_to(e, client ? IBV_QPS_RTS : IBV_QPS_INIT);
    if (client) {
        fill(e->buf, 3000, 1);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 3000);
        stays_empty(e->send_cq);
    }
    barrier();
    if (server) {
        PRISTINE(e->buf, 3000);
        raise_to(e, IBV_QPS_RTS);
    } else {
        sent(e, 1);
    }
    barrier();
    FILLED(e->buf, 3000, 1);
}

CASE(reset_discards_work_and_allows_reuse, MANUAL | RNR)
{
    struct end *e = pair();
    if (client) {
        post_receive(e, 1, 0, 8);
        post(e, IBV_WR_SEND, .id = 2, .length = 8); /* finds no receive */
    }
    barrier();
    OK(move_to(e, IBV_QPS_RESET));
    stays_empty(e->send_cq);
    stays_empty(e->recv_cq);
    e->shape.psn += 5000;
    swap_cards(e);
    raise_to(e, IBV_QPS_RTS);
    works(e);
}

CASE(a_failed_qp_can_be_reset_and_reused, MANUAL)
{
    struct end *e = pair();
    works(e);
    OK(move_to(e, IBV_QPS_ERR));
    OK(move_to(e, IBV_QPS_RESET));
    swap_cards(e);
    raise_to(e, IBV_QPS_RTS);
    works(e);
}

CASE(sqd_drains_and_holds_new_work, MANUAL | EXACT)
{
    struct end *e = pair();
    if (client) {
        perform(e, IBV_WR_RDMA_WRITE, .length = 8);
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
        OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
        async_event(e, IBV_EVENT_SQ_DRAINED, e->qp);
        EQ(query(e).sq_draining, 0);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
        stays_empty(e->send_cq);
    }
    barrier();
    if (server)
        perform(e, IBV_WR_RDMA_READ, .length = 8); /* the responder goes on */
    barrier();
    if (client) {
        OK(move_to(e, IBV_QPS_RTS));
        sent(e, 1);
    }
}

static struct end *introduced(void)
{
    specified_timeouts();
    struct end *e = lone_end(HASTY, .size = MIB);
    swap_cards(e);
    return e;
}

/* The client's Write must run out of retries without having reached the server's memory. */
static void check_unanswered(struct end *e)
{
    barrier();
    if (client) {
        fill(e->buf, MIB, 1);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = MIB);
        post(e, IBV_WR_RDMA_WRITE, .id = 2, .length = 8);
        send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
        send_ends(e, 2, IBV_WC_WR_FLUSH_ERR);
        EQ(state_of(e), IBV_QPS_ERR);
    }
    barrier();
    if (server)
        PRISTINE(e->buf, MIB);
}

CASE(a_wrong_qp_number_gets_no_answer, MANUAL)
{
    struct end *e = introduced();
    if (client)
        e->peer.qpn ^= 0x800;
    raise_to(e, IBV_QPS_RTS);
    check_unanswered(e);
    CHECK(client || state_of(e) == IBV_QPS_RTS);
}

CASE(a_psn_ahead_of_the_responder_is_never_executed, MANUAL)
{
    struct end *e = introduced();
    if (client)
        e->shape.psn += 1000;
    raise_to(e, IBV_QPS_RTS);
    check_unanswered(e);
    CHECK(client || state_of(e) == IBV_QPS_RTS);
}

CASE(a_psn_behind_the_responder_is_never_executed, MANUAL)
{
    struct end *e = introduced();
    if (client)
        e->shape.psn -= 1000;
    raise_to(e, IBV_QPS_RTS);
    barrier();
    if (client) {
        /* It is acknowledged as a duplicate, and requesters differ in what they make of that. */
        fill(e->buf, 8, 1);
        post(e, IBV_WR_RDMA_WRITE, .length = 8);
        next_completion(HERE, e->send_cq);
    }
    barrier();
    if (server)
        PRISTINE(e->buf, 8);
}

CASE(a_responder_that_answers_another_qp_is_not_heard, MANUAL)
{
    struct end *e = introduced();
    if (server)
        e->peer.qpn ^= 0x800;
    raise_to(e, IBV_QPS_RTS);
    barrier();
    if (client) {
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
    }
}

CASE(a_responder_in_init_is_silent, MANUAL)
{
    struct end *e = introduced();
    raise_to(e, client ? IBV_QPS_RTS : IBV_QPS_INIT);
    check_unanswered(e);
}

CASE(a_responder_of_another_type_is_silent, MANUAL | UC)
{
    specified_timeouts();
    check_unanswered(pair(HASTY, .size = MIB, .type = client ? IBV_QPT_RC : IBV_QPT_UC));
}

/* Once a QP has left service, memory that was reachable through it no longer is. */
static void check_retired(void (*retire)(struct end *))
{
    specified_timeouts();
    struct end *e = pair(.timeout = 15, .retry = 3, .size = MIB);
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = 64 * KIB);
    barrier();
    if (server)
        retire(e);
    check_unanswered(e);
}

static void fail_qp(struct end *e) { OK(move_to(e, IBV_QPS_ERR)); }
static void reset_qp(struct end *e) { OK(move_to(e, IBV_QPS_RESET)); }

CASE(a_responder_in_error_is_silent, MANUAL) { check_retired(fail_qp); }
CASE(a_reset_responder_is_silent, MANUAL) { check_retired(reset_qp); }
CASE(a_destroyed_responder_is_silent, MANUAL) { check_retired(destroy_qp); }

CASE(retries_take_the_specified_time, MANUAL)
{
    specified_timeouts();
    struct end *e = lone_end(.timeout = 14, .retry = 2);
    swap_cards(e);
    if (server)
        return;
    raise_to(e, IBV_QPS_RTS);
    double start = now();
    post(e, IBV_WR_SEND, .id = 1);
    send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
    CHECK(now() - start >= 3 * 0.067);
}

CASE(timeout_zero_waits_for_ever, MANUAL)
{
    specified_timeouts();
    struct end *e = lone_end(.timeout = 0, .retry = 0);
    swap_cards(e);
    if (server)
        return;
    raise_to(e, IBV_QPS_RTS);
    post(e, IBV_WR_SEND, .id = 1);
    stays_empty(e->send_cq);
    OK(move_to(e, IBV_QPS_ERR));
    send_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
}
