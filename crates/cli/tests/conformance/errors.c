/* RC requests that fail: the status on each side, the events, the states and the flushing. */
#include "suite.h"

/* Posts `work` between two good requests; only the earlier one may succeed. */
static void expect_failure(struct end *e, struct work work, enum ibv_wc_status status)
{
    struct work before = {IBV_WR_SEND, .id = 1}, after = {IBV_WR_SEND, .id = 3};
    work.id = 2;
    work.unsignalled = after.unsignalled = true;
    post_receive(e, 4, 0, 8);
    OK(post_work(e, before));
    OK(post_work(e, work));
    OK(post_work(e, after));
    sent(e, 1);
    EQ(send_ends(e, 2, status).qp_num, e->qp->qp_num);
    send_ends(e, 3, IBV_WC_WR_FLUSH_ERR);
    receive_ends(e, 4, IBV_WC_WR_FLUSH_ERR);
    EQ(state_of(e), IBV_QPS_ERR);
}

/* The server's side of expect_failure(), up to the failing request. */
static void take_the_first(struct end *e)
{
    post_receive(e, 1, 0, 0);
    barrier();
    received(e, 1);
}

/* A request that takes no receive is refused: both QPs fail, and the server gets `event`. */
static void check_nak(struct end *e, struct work work, enum ibv_wc_status status,
                      enum ibv_event_type event)
{
    doing("opcode %d, %zu bytes", work.opcode, work.length);
    if (client) {
        if (work.opcode == IBV_WR_RDMA_WRITE)
            fill(e->buf, work.length, 1);
        barrier();
        expect_failure(e, work, status);
    } else {
        take_the_first(e);
        UNTIL(state_of(e) == IBV_QPS_ERR);
        if (has(EXACT))
            async_event(e, event, e->qp);
        PRISTINE(e->buf, e->shape.size);
    }
}

#define SIZE (128 * KIB)

static const struct work one_sided[] = {
    {IBV_WR_RDMA_WRITE, .length = 8},
    {IBV_WR_RDMA_WRITE, .length = SIZE / 2},
    {IBV_WR_RDMA_READ, .length = 8},
    {IBV_WR_RDMA_READ, .length = SIZE / 2},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1},
    {IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare_add = UINT64_MAX},
};

static unsigned right_for(const struct work *work)
{
    return work->opcode == IBV_WR_RDMA_WRITE  ? IBV_ACCESS_REMOTE_WRITE
           : work->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ
                                              : IBV_ACCESS_REMOTE_ATOMIC;
}

/* Both sides call `spoil`, which must put each kind of request out of bounds. */
static void check_access_errors(void (*spoil)(struct end *, const struct work *))
{
    EACH(work, one_sided) {
        struct end *e = pair(.size = SIZE);
        spoil(e, work);
        check_nak(e, *work, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
        barrier();
    }
}

/* Replaces the server's region. */
static void register_again(struct end *e, struct ibv_pd *pd, size_t at, size_t length, int access)
{
    if (server) {
        OK(ibv_dereg_mr(e->mr));
        e->mr = MADE(ibv_reg_mr(pd, e->buf + at, length, access));
    }
    advertise(e, e->mr);
}

static void wrong_key(struct end *e, const struct work *work) { e->peer.rkey ^= 1; }

static void dead_key(struct end *e, const struct work *work)
{
    uint32_t old = e->peer.rkey;
    if (client)
        perform(e, IBV_WR_RDMA_READ, .length = SIZE);
    barrier();
    /* A device may give the same key out again, if only by chance. */
    do {
        register_again(e, e->pd, 0, SIZE, FULL_ACCESS);
        bool same = e->peer.rkey == old;
        client ? TELL(same) : HEAR(same);
        if (!same)
            break;
    } while (true);
    e->peer.rkey = old;
}

static void before_the_start(struct end *e, const struct work *work)
{
    register_again(e, e->pd, 8, SIZE - 8, FULL_ACCESS);
    e->peer.address -= 8;
}

static void past_the_end(struct end *e, const struct work *work)
{
    register_again(e, e->pd, 0, work->length - 1, FULL_ACCESS);
}

static void wrapping_address(struct end *e, const struct work *work)
{
    e->peer.address = UINT64_MAX - 7;
}

static void another_pd(struct end *e, const struct work *work)
{
    register_again(e, MADE(ibv_alloc_pd(device())), 0, SIZE, FULL_ACCESS);
}

static void missing_right(struct end *e, const struct work *work)
{
    register_again(e, e->pd, 0, SIZE, FULL_ACCESS & ~right_for(work));
}

CASE(a_wrong_rkey, NAK) { check_access_errors(wrong_key); }
CASE(a_deregistered_rkey, NAK) { check_access_errors(dead_key); }
CASE(a_range_before_the_region, NAK) { check_access_errors(before_the_start); }
CASE(a_range_past_the_region, NAK) { check_access_errors(past_the_end); }
CASE(a_range_that_wraps, NAK | EXACT) { check_access_errors(wrapping_address); }
CASE(a_region_of_another_pd, NAK) { check_access_errors(another_pd); }
CASE(a_region_without_the_right, NAK) { check_access_errors(missing_right); }

CASE(a_qp_without_the_right, NAK | MANUAL)
{
    EACH(work, one_sided)
        check_nak(pair(.size = SIZE, .access = REMOTE_ACCESS & ~right_for(work)), *work,
                  IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
}

CASE(an_empty_write_still_needs_the_qps_right, NAK | MANUAL)
{
    check_nak(pair(.access = 0), (struct work){.opcode = IBV_WR_RDMA_WRITE}, IBV_WC_REM_INV_REQ_ERR,
              IBV_EVENT_QP_REQ_ERR);
}

CASE(a_right_can_be_withdrawn_in_rts, NAK | MANUAL)
{
    struct end *e = pair(.size = SIZE);
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = SIZE);
    barrier();
    OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qp_access_flags = 0}, IBV_QP_ACCESS_FLAGS));
    check_nak(e, one_sided[1], IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
}

CASE(a_misaligned_atomic, NAK | EXACT)
{
    check_nak(pair(), (struct work){IBV_WR_ATOMIC_FETCH_AND_ADD, .to = 4, .length = 8},
              IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR);
}

CASE(a_read_without_responder_resources, NAK | MANUAL)
{
    EACH(work, one_sided)
        if (work->opcode != IBV_WR_RDMA_WRITE)
            check_nak(pair(.size = SIZE, .reads_in = 0), *work, IBV_WC_REM_INV_REQ_ERR,
                      IBV_EVENT_QP_ACCESS_ERR);
}

/* The failing request takes the receive `sge`, which reports the error in place of an event. */
static void check_failed_receive(struct end *e, struct work work, struct ibv_sge sge,
                                 enum ibv_wc_status requester, enum ibv_wc_status responder)
{
    if (client) {
        fill(e->buf, work.length, 1);
        barrier();
        expect_failure(e, work, requester);
        return;
    }
    post_receive(e, 1, 0, 0);
    OK(post_receive_list(e, 2, &sge, 1));
    post_receive(e, 3, 0, 0);
    barrier();
    received(e, 1);
    if (has(EXACT))
        receive_ends(e, 2, responder);
    else
        CHECK(next_completion(HERE, e->recv_cq).status != IBV_WC_SUCCESS);
    receive_ends(e, 3, IBV_WC_WR_FLUSH_ERR);
    EQ(state_of(e), IBV_QPS_ERR);
    no_async_event(e);
}

CASE(a_send_longer_than_its_receive, NAK | EXACT)
{
    static const size_t lengths[] = {2, 1025, SIZE};
    EACH(length, lengths) {
        struct end *e = pair(.size = SIZE);
        check_failed_receive(e, (struct work){IBV_WR_SEND, .length = *length},
                             span(e, 0, *length - 1), IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR);
        if (server)
            PRISTINE(e->buf + *length - 1, 1);
    }
}

CASE(a_write_with_immediate_and_a_wrong_rkey, NAK | EXACT)
{
    struct end *e = pair();
    e->peer.rkey ^= 1;
    check_failed_receive(e, (struct work){IBV_WR_RDMA_WRITE_WITH_IMM, .length = 8}, span(e, 0, 8),
                         IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_ACCESS_ERR);
}

enum flaw { WRONG_KEY, PAST_THE_END, OTHER_PD, READ_ONLY, FLAWS };

/* Sixty-four bytes that the end may not use. Regions made for it are never deregistered. */
static struct ibv_sge flawed(struct end *e, enum flaw flaw)
{
    struct ibv_sge sge = span(e, e->shape.size - 64, 64);
    doing("flaw %d", flaw);
    if (flaw == WRONG_KEY)
        sge.lkey ^= 1;
    if (flaw == PAST_THE_END)
        sge.addr++;
    if (flaw == OTHER_PD) {
        struct ibv_pd *pd = MADE(ibv_alloc_pd(e->pd->context));
        sge.lkey = MADE(ibv_reg_mr(pd, e->buf, e->shape.size, FULL_ACCESS))->lkey;
    }
    if (flaw == READ_ONLY) {
        OK(ibv_dereg_mr(e->mr));
        e->mr = MADE(ibv_reg_mr(e->pd, e->buf, e->shape.size, 0));
        sge.lkey = e->mr->lkey;
    }
    return sge;
}

CASE(a_bad_receive_buffer, NAK)
{
    REPEAT(flaw, FLAWS) {
        struct end *e = pair();
        check_failed_receive(e, (struct work){IBV_WR_SEND, .length = 64},
                             server ? flawed(e, flaw) : span(e, 0, 0), IBV_WC_REM_OP_ERR,
                             IBV_WC_LOC_PROT_ERR);
        if (server)
            PRISTINE(e->buf, e->shape.size);
    }
}

CASE(a_fetch_is_sent_before_its_lkey_is_checked, EXACT)
{
    const enum ibv_wr_opcode fetches[] = {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_READ};
    EACH(opcode, fetches) {
        REPEAT(wrong_rkey, 2) {
            struct end *e = pair();
            struct ibv_sge sge = span(e, 0, 8);
            sge.lkey ^= 1;
            e->peer.rkey ^= wrong_rkey;
            if (client) {
                post(e, *opcode, .id = 1, .list = &sge, .entries = 1, .compare_add = 8);
                send_ends(e, 1, wrong_rkey ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
            }
            barrier();
            bool adds = server && *opcode != IBV_WR_RDMA_READ && !wrong_rkey;
            EQ(*(uint64_t *)e->buf, UINT64_MAX + 8 * adds);
            if (has(IWARP))
                cm_event(DISCONNECTED);
        }
    }
}

/* The requester alone fails. On iWARP it takes the connection with it. */
static void check_local_errors(enum ibv_wr_opcode opcode, unsigned flaws)
{
    REPEAT(flaw, flaws) {
        struct end *e = pair();
        if (client) {
            struct ibv_sge sge = flawed(e, flaw);
            barrier();
            expect_failure(e, (struct work){opcode, .list = &sge, .entries = 1},
                           IBV_WC_LOC_PROT_ERR);
        } else {
            post_receive(e, 0, 0, 64);
            post_receive(e, 1, 0, 64);
            barrier();
            received(e, 0);
        }
        barrier();
        PRISTINE(e->buf, e->shape.size);
        if (has(IWARP))
            cm_event(DISCONNECTED);
        else
            CHECK(client || state_of(e) == IBV_QPS_RTS);
    }
}

CASE(a_bad_send_buffer, EXACT) { check_local_errors(IBV_WR_SEND, READ_ONLY); }
CASE(a_bad_write_buffer, EXACT) { check_local_errors(IBV_WR_RDMA_WRITE, READ_ONLY); }
CASE(a_bad_read_sink, ANY) { check_local_errors(IBV_WR_RDMA_READ, FLAWS); }

CASE(malformed_requests_are_refused, ATOMIC)
{
    const struct work malformed[] = {
        {IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 4},
        {IBV_WR_RDMA_READ, .length = 8, .flags = IBV_SEND_INLINE},
        {.opcode = IBV_WR_TSO},
        {.opcode = 99},
    };
    REPEAT(i, has(EXACT) ? COUNT(malformed) : 1) {
        doing("request %u", i);
        struct end *e = pair();
        if (client)
            check_refused(HERE, e, malformed[i]);
        barrier();
        if (has(IWARP)) {
            OK(rdma_disconnect(e->id));
            cm_event(DISCONNECTED);
        }
    }
}

CASE(entering_error_flushes_everything_in_order, RNR | EXACT)
{
    struct end *e = pair();
    if (server)
        return;
    REPEAT(i, 6) {
        if (i == 3)
            OK(move_to(e, IBV_QPS_ERR));
        post_receive(e, i, 0, 8);
        post(e, IBV_WR_SEND, .id = i, .unsignalled = i % 2);
    }
    REPEAT(i, 6) {
        EQ(send_ends(e, i, IBV_WC_WR_FLUSH_ERR).qp_num, e->qp->qp_num);
        EQ(receive_ends(e, i, IBV_WC_WR_FLUSH_ERR).qp_num, e->qp->qp_num);
    }
    stays_empty(e->send_cq);
    no_async_event(e);
}

CASE(a_failure_spares_other_qps, NAK)
{
    struct end *e = pair(), *other = pair();
    wrong_key(e, NULL);
    check_nak(e, one_sided[0], IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
    works(other);
}

static void check_waits_for_a_receive(enum ibv_wr_opcode opcode, size_t length)
{
    struct end *e = pair(.size = SIZE, .rnr_timer = 1);
    if (client) {
        fill(e->buf, length, 1);
        post(e, opcode, .id = 1, .length = length);
        stays_empty(e->send_cq); /* far longer than seven waits */
    }
    barrier();
    if (server)
        post_receive(e, 1, 0, length);
    EQ((client ? sent(e, 1) : received(e, 1)).qp_num, e->qp->qp_num);
    FILLED(e->buf, length, 1);
    works(e);
}

CASE(a_send_waits_for_a_receive, RNR)
{
    check_waits_for_a_receive(IBV_WR_SEND, 8);
    check_waits_for_a_receive(IBV_WR_SEND, SIZE);
}

CASE(a_write_with_immediate_waits_for_a_receive, RNR)
{
    check_waits_for_a_receive(IBV_WR_RDMA_WRITE_WITH_IMM, 8);
    check_waits_for_a_receive(IBV_WR_RDMA_WRITE_WITH_IMM, SIZE);
}

CASE(rnr_retries_run_out, RNR | MANUAL)
{
    for (unsigned retries = 0; retries <= 3; retries += 3) {
        /* The wait is the responder's: code 23 is 30.72 ms. */
        struct end *e = pair(.rnr_retry = retries, .rnr_timer = server ? 23 : 1);
        if (client) {
            barrier();
            double start = now();
            expect_failure(e, (struct work){IBV_WR_SEND, .length = 8}, IBV_WC_RNR_RETRY_EXC_ERR);
            CHECK(!has(EXACT) || now() - start >= retries * 0.03072);
        } else {
            take_the_first(e);
        }
        barrier();
        CHECK(client || state_of(e) == IBV_QPS_RTS);
    }
}

CASE(a_receiver_that_was_keeping_up_may_be_late, RNR | MANUAL | EXACT)
{
    struct end *e = pair(.rnr_retry = 0);
    works(e);
    if (client)
        post(e, IBV_WR_SEND, .id = 1, .length = 8);
    barrier();
    REPEAT(i, server ? 2 : 0)
        post_receive(e, i, 0, 8);
    if (client)
        send_ends(e, 1, IBV_WC_SUCCESS);
    barrier();
    if (client)
        expect_failure(e, (struct work){IBV_WR_SEND, .length = 8}, IBV_WC_RNR_RETRY_EXC_ERR);
    barrier();
}

CASE(a_qp_waiting_for_a_receive_blocks_no_other, RNR)
{
    struct end *stuck = pair(.size = SIZE), *other = pair();
    REPEAT(i, client ? 16 : 0)
        post(stuck, IBV_WR_SEND, .id = i, .length = SIZE);
    REPEAT(i, 20)
        works(other);
    REPEAT(i, 16) {
        if (server)
            post_receive(stuck, i, 0, SIZE);
        client ? sent(stuck, i) : received(stuck, i);
    }
}
