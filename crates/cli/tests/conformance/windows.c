/* Memory windows. The server owns them, and the client uses their keys. */
#include "suite.h"

#define SIZE (128 * KIB)
#define START (4 * KIB)
/* Long enough for the direct route. */
#define LENGTH (64 * KIB)
#define BINDABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)

struct window {
    struct ibv_mw *mw;
    struct ibv_mw_bind_info info;
};

/* An unbound window, over a region of its own that has no remote rights. */
static struct window make_window(struct end *e, enum ibv_mw_type type, int region_access)
{
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, e->buf, SIZE, region_access));
    return (struct window){MADE(ibv_alloc_mw(e->pd, type)),
                           {mr, (uintptr_t)e->buf + START, LENGTH, REMOTE_ACCESS}};
}

static void drop_window(struct window *w)
{
    OK(ibv_dealloc_mw(w->mw));
    OK(ibv_dereg_mr(w->info.mr));
}

static enum ibv_wc_status complete(struct end *e, struct ibv_send_wr wr, enum ibv_wc_opcode opcode)
{
    struct ibv_send_wr *bad;
    wr.send_flags = IBV_SEND_SIGNALED;
    OK(ibv_post_send(e->qp, &wr, &bad));
    struct ibv_wc wc = next_completion(HERE, e->send_cq);
    CHECK(wc.status != IBV_WC_SUCCESS || wc.opcode == opcode);
    return wc.status;
}

static enum ibv_wc_status bind_window(struct end *e, struct window *w)
{
    if (w->mw->type == IBV_MW_TYPE_1) {
        OK(ibv_bind_mw(e->qp, w->mw, &(struct ibv_mw_bind){0, IBV_SEND_SIGNALED, w->info}));
        return next_completion(HERE, e->send_cq).status;
    }
    w->mw->rkey = ibv_inc_rkey(w->mw->rkey);
    struct ibv_send_wr wr = {.opcode = IBV_WR_BIND_MW, .bind_mw = {w->mw, w->mw->rkey, w->info}};
    return complete(e, wr, IBV_WC_BIND_MW);
}

static enum ibv_wc_status invalidate(struct end *e, uint32_t key)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = key};
    return complete(e, wr, IBV_WC_LOCAL_INV);
}

/* Aims the client's requests at the window. */
static void share(struct end *e, const struct window *w)
{
    if (client)
        return advertise(e, NULL);
    uintptr_t first = w->info.mw_access_flags & IBV_ACCESS_ZERO_BASED ? 0 : w->info.addr;
    advertise(e, &(struct ibv_mr){.rkey = w->mw->rkey, .addr = (void *)first});
}

static struct window open_window(struct end *e, enum ibv_mw_type type, unsigned access)
{
    struct window w = {0};
    if (server) {
        w = make_window(e, type, BINDABLE);
        w.info.mw_access_flags = access;
        OK(bind_window(e, &w));
    }
    share(e, &w);
    return w;
}

/* The client writes the whole window and reads it back, and nothing around it changes. */
static void check_open(struct end *e)
{
    if (client) {
        fill(e->buf, LENGTH, 5);
        perform(e, IBV_WR_RDMA_WRITE, .length = LENGTH);
        perform(e, IBV_WR_RDMA_READ, .at = LENGTH, .length = LENGTH);
        FILLED(e->buf + LENGTH, LENGTH, 5);
    }
    barrier();
    if (server) {
        PRISTINE(e->buf, START);
        FILLED(e->buf + START, LENGTH, 5);
        PRISTINE(e->buf + START + LENGTH, SIZE - START - LENGTH);
        memset(e->buf, UNTOUCHED, SIZE);
    }
}

/* On iWARP an error also ends the connection, which the next one must not take for its own. */
static void see_iwarp_end(void)
{
    if (has(IWARP))
        cm_event(DISCONNECTED);
    barrier();
}

/* A Write at offset `to` ends the connection and changes nothing. */
static void check_shut(struct end *e, size_t to)
{
    barrier();
    if (client) {
        fill(e->buf, LENGTH, 6);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .to = to, .length = LENGTH / 2);
        if (has(NAK))
            send_ends(e, 1, IBV_WC_REM_ACCESS_ERR);
    } else {
        UNTIL(state_of(e) == IBV_QPS_ERR);
        PRISTINE(e->buf, SIZE);
    }
    see_iwarp_end();
}

static const enum ibv_mw_type types[] = {IBV_MW_TYPE_1, IBV_MW_TYPE_2};

CASE(a_window_opens_its_range_and_no_more, EXACT)
{
    EACH(type, types) {
        struct end *e = pair(.size = SIZE);
        struct window w = open_window(e, *type, REMOTE_ACCESS);
        check_open(e);
        check_shut(e, LENGTH / 2 + 1);
        if (server)
            drop_window(&w);
    }
}

CASE(a_window_has_its_own_rights, EXACT)
{
    struct end *e = pair(.size = SIZE);
    struct window w = open_window(e, IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_READ);
    if (client)
        perform(e, IBV_WR_RDMA_READ, .length = LENGTH);
    check_shut(e, 0);
    if (server)
        drop_window(&w);
}

CASE(a_window_may_be_zero_based, EXACT | ATOMIC)
{
    struct end *e = pair(.size = SIZE);
    struct window w = open_window(e, IBV_MW_TYPE_2, REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED);
    check_open(e);
    barrier();
    if (client)
        perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .to = 8, .length = 8, .compare_add = 1);
    barrier();
    if (server) {
        UNIFORM(e->buf + START + 8, 8, 0);
        drop_window(&w);
    }
}

CASE(every_way_of_closing_a_window_kills_its_key, EXACT)
{
    enum { REBIND, UNBIND, INVALIDATE, INVALIDATE_AND_BIND, DEALLOCATE, WAYS };
    REPEAT(way, WAYS) {
        doing("way %u", way);
        struct end *e = pair(.size = SIZE);
        struct window w = open_window(e, types[way > UNBIND], REMOTE_ACCESS);
        check_open(e);
        if (server && way == DEALLOCATE) {
            drop_window(&w);
        } else if (server) {
            if (way > UNBIND)
                OK(invalidate(e, w.mw->rkey));
            if (way == UNBIND)
                w.info.length = 0;
            if (way != INVALIDATE)
                OK(bind_window(e, &w));
        }
        check_shut(e, 0);
        if (server && way != DEALLOCATE)
            drop_window(&w);
    }
}

static void send_with_invalidate(struct end *e, enum ibv_wc_status status)
{
    if (server)
        post_receive(e, 7, 0, 0);
    barrier();
    struct ibv_send_wr wr = {.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = e->peer.rkey};
    if (client)
        EQ(complete(e, wr, IBV_WC_SEND), status);
}

CASE(a_send_invalidates_a_window, EXACT)
{
    struct end *e = pair(.size = SIZE);
    struct window w = open_window(e, IBV_MW_TYPE_2, REMOTE_ACCESS);
    check_open(e);
    send_with_invalidate(e, IBV_WC_SUCCESS);
    if (server) {
        struct ibv_wc wc = received(e, 7);
        EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
        EQ(wc.invalidated_rkey, w.mw->rkey);
    }
    check_shut(e, 0);
    if (server)
        drop_window(&w);
}

CASE(a_send_invalidates_no_other_key, EXACT)
{
    REPEAT(windowed, 2) {
        struct end *e = pair(.size = SIZE);
        struct window w = {0};
        if (windowed)
            w = open_window(e, IBV_MW_TYPE_1, REMOTE_ACCESS);
        /* On iWARP a Send has succeeded once TCP has it. */
        send_with_invalidate(e, has(NAK) ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
        if (server) {
            CHECK(next_completion(HERE, e->recv_cq).status != IBV_WC_SUCCESS);
            EQ(state_of(e), IBV_QPS_ERR);
        }
        if (w.mw)
            drop_window(&w);
        see_iwarp_end();
    }
}

CASE(only_type_1_is_open_through_other_qps, EXACT | MANUAL)
{
    EACH(type, types) {
        struct end *first = pair(.size = SIZE), *second = pair(.size = SIZE, .beside = first);
        struct window w = open_window(first, *type, REMOTE_ACCESS);
        share(second, &w);
        *type == IBV_MW_TYPE_1 ? check_open(second) : check_shut(second, 0);
        barrier();
        check_open(first);
        if (server)
            drop_window(&w);
    }
}

CASE(a_bind_that_breaks_a_rule_fails, EXACT)
{
    enum { NOT_BINDABLE, READ_ONLY, TOO_LONG, EMPTY, BOUND, ZERO_BASED, OTHER_PD, RULES };
    REPEAT(rule, RULES) {
        doing("rule %u", rule);
        struct end *e = pair(.size = SIZE);
        if (server) {
            int access = rule == NOT_BINDABLE ? FULL_ACCESS
                         : rule == READ_ONLY  ? IBV_ACCESS_MW_BIND
                                              : BINDABLE;
            struct end *owner = rule == OTHER_PD ? lone_end(.size = SIZE) : e;
            struct window w = make_window(owner, types[rule != ZERO_BASED], access);
            w.info.length = rule == TOO_LONG ? SIZE - START + 1 : rule == EMPTY ? 0 : LENGTH;
            w.info.mw_access_flags |= rule == ZERO_BASED ? IBV_ACCESS_ZERO_BASED : 0;
            if (rule == BOUND)
                OK(bind_window(e, &w));
            EQ(bind_window(e, &w), IBV_WC_MW_BIND_ERR);
            EQ(state_of(e), IBV_QPS_ERR);
            drop_window(&w);
        }
        see_iwarp_end();
    }
}

CASE(a_bound_window_holds_its_region_and_is_no_lkey, EXACT)
{
    struct end *e = pair(.size = SIZE);
    if (server) {
        struct window w = make_window(e, IBV_MW_TYPE_2, BINDABLE);
        OK(bind_window(e, &w));
        EQ(ibv_dereg_mr(w.info.mr), EBUSY);
        CHECK(ibv_rereg_mr(w.info.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
        struct ibv_sge sge = {w.info.addr, 8, w.mw->rkey};
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .list = &sge, .entries = 1);
        send_ends(e, 1, IBV_WC_LOC_PROT_ERR);
        drop_window(&w);
    }
    barrier();
}

CASE(uc_binds_windows_too, EXACT | UC)
{
    struct end *e = pair(.type = IBV_QPT_UC, .size = SIZE);
    struct window w = open_window(e, IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_WRITE);
    if (client) {
        fill(e->buf, 64, 1);
        perform(e, IBV_WR_RDMA_WRITE, .length = 64);
    }
    works(e);
    if (server) {
        FILLED(e->buf + START, 64, 1);
        OK(invalidate(e, w.mw->rkey));
        drop_window(&w);
    }
}
