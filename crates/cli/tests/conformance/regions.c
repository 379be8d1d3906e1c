/* Other kinds of region and domain, re-registration, and the times of completions. */
#include "suite.h"

#include <sys/mman.h>
#include <time.h>

#define HALF (64 * KIB)

CASE(reregistration_moves_the_key, EXACT | NAK)
{
    struct end *e = pair(.size = 2 * HALF);
    const int move = IBV_REREG_MR_CHANGE_TRANSLATION;
    if (client)
        perform(e, IBV_WR_RDMA_READ, .length = HALF);
    barrier();
    if (server) {
        EQ(ibv_rereg_mr(e->mr, move, NULL, (void *)4096, 1, 0), IBV_REREG_MR_ERR_CMD);
        CHECK(e->mr->addr == e->buf);
        OK(ibv_rereg_mr(e->mr, move, NULL, e->buf + HALF, HALF, 0));
    }
    advertise(e, e->mr);
    if (client) {
        fill(e->buf, HALF, 1);
        perform(e, IBV_WR_RDMA_WRITE, .length = HALF);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .to = -HALF, .length = HALF);
        send_ends(e, 1, IBV_WC_REM_ACCESS_ERR);
    }
    barrier();
    if (server) {
        PRISTINE(e->buf, HALF);
        FILLED(e->buf + HALF, HALF, 1);
    }
}

CASE(reregistration_tells_bad_input_from_a_refusal, EXACT | SOLO)
{
    struct end *e = lone_end();
    const int move = IBV_REREG_MR_CHANGE_TRANSLATION, change = IBV_REREG_MR_CHANGE_ACCESS;
    const struct {
        int flags;
        void *address;
        size_t length;
        int access, result;
    } calls[] = {
        {move, e->buf, 0, 0, IBV_REREG_MR_ERR_INPUT},
        {move, NULL, 8, 0, IBV_REREG_MR_ERR_INPUT},
        {move, e->buf, 8, IBV_ACCESS_LOCAL_WRITE, IBV_REREG_MR_ERR_INPUT},
        {1 << 8, NULL, 0, 0, IBV_REREG_MR_ERR_INPUT},
        {change, NULL, 0, IBV_ACCESS_REMOTE_WRITE, IBV_REREG_MR_ERR_CMD},
        {0, NULL, 0, 0, IBV_REREG_MR_ERR_CMD},
    };
    EACH(call, calls) {
        doing("call %td", call - calls);
        errno = 0;
        EQ(ibv_rereg_mr(e->mr, call->flags, NULL, call->address, call->length, call->access), call->result);
        EQ(errno, EINVAL);
    }
}

CASE(an_allocated_buffer_is_no_dma_buffer, EXACT | SOLO)
{
    void *(*allocate)(struct ibv_pd *, size_t, void **) = MADE(dlsym(RTLD_DEFAULT, "ibv_alloc_buf"));
    void *buffer;
    MADE(allocate(lone_end()->pd, KIB, &buffer));
    FAILS_WITH(NEWER(ibv_export_buf_dmabuf_fd)(buffer), ENODATA);
    NEWER(ibv_free_buf)(buffer);
}

CASE(a_region_holds_only_its_new_pd, EXACT | SOLO)
{
    struct ibv_pd *old = MADE(ibv_alloc_pd(device())), *new = MADE(ibv_alloc_pd(device()));
    struct ibv_mr *mr = MADE(ibv_reg_mr(old, map_buffer(KIB), KIB, 0));
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, new, NULL, 0, 0));
    EQ(ibv_dealloc_pd(new), EBUSY);
    OK(ibv_dealloc_pd(old));
    OK(ibv_dereg_mr(mr));
    OK(ibv_dealloc_pd(new));
}

CASE(an_implicit_region_follows_the_address_space, EXACT | NAK)
{
    struct end *e = pair(.size = HALF);
    struct ibv_mr *all = MADE(ibv_reg_mr(e->pd, NULL, SIZE_MAX, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
    uint8_t *later = map_buffer(HALF);
    struct ibv_sge sge = {(uintptr_t)later, HALF, all->lkey}, pinned = span(e, 0, HALF);
    const enum ibv_advise_mr_advice advice = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    OK(ibv_advise_mr(e->pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1));
    CHECK(ibv_advise_mr(e->pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &pinned, 1));
    advertise(e, &(struct ibv_mr){.rkey = all->rkey, .addr = later});
    if (client) {
        fill(later, HALF, 2);
        perform(e, IBV_WR_RDMA_WRITE, .list = &sge, .entries = 1);
    }
    barrier();
    FILLED(later, HALF, 2);
    /* Unlike unmapping, this keeps others from using the addresses. */
    OK(mprotect(later, HALF, PROT_NONE));
    barrier();
    if (client) {
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = HALF);
        send_ends(e, 1, IBV_WC_REM_ACCESS_ERR);
    }
    barrier();
    OK(ibv_dereg_mr(all));
}

CASE(a_null_region_gives_zeros_and_takes_anything, EXACT)
{
    struct end *e = pair();
    struct ibv_mr *null = MADE(ibv_alloc_null_mr(e->pd));
    struct ibv_sge list[] = {{(uintptr_t)e->buf, 100, null->lkey}, span(e, 100, 100)};
    if (client) {
        fill(e->buf + 100, 100, 3);
        perform(e, IBV_WR_RDMA_WRITE, .list = list, .entries = 2);
        memset(e->buf, UNTOUCHED, 200);
        perform(e, IBV_WR_RDMA_READ, .list = list, .entries = 2);
    }
    barrier();
    UNIFORM(e->buf, 100, client ? UNTOUCHED : 0);
    FILLED(e->buf + 100, 100, 3);
    OK(ibv_dereg_mr(null));
}

CASE(device_memory_is_reached_by_offset, EXACT)
{
    struct end *e = pair(.size = HALF);
    struct ibv_alloc_dm_attr attr = {.length = HALF + KIB};
    struct ibv_dm *dm = MADE(ibv_alloc_dm(e->pd->context, &attr));
    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(e->pd, dm, KIB, HALF, FULL_ACCESS | IBV_ACCESS_ZERO_BASED));
    advertise(e, mr);
    if (client) {
        fill(e->buf, HALF, 4);
        perform(e, IBV_WR_RDMA_WRITE, .length = HALF);
        perform(e, IBV_WR_RDMA_READ, .length = 8);
    }
    barrier();
    if (server)
        OK(ibv_memcpy_from_dm(e->buf, dm, KIB, HALF));
    FILLED(e->buf, HALF, 4);
    EQ(ibv_free_dm(dm), EBUSY);
    OK(ibv_dereg_mr(mr));
    OK(ibv_free_dm(dm));
}

CASE(a_parent_domain_holds_its_pd_and_thread_domain, EXACT | SOLO)
{
    struct ibv_parent_domain_init_attr attr = {
        .pd = MADE(ibv_alloc_pd(device())),
        .td = MADE(ibv_alloc_td(device(), &(struct ibv_td_init_attr){0})),
    };
    struct ibv_pd *parent = MADE(ibv_alloc_parent_domain(device(), &attr));
    EQ(ibv_dealloc_td(attr.td), EBUSY);
    EQ(ibv_dealloc_pd(attr.pd), EBUSY);
    OK(ibv_dealloc_pd(parent));
    OK(ibv_dealloc_td(attr.td));
    OK(ibv_dealloc_pd(attr.pd));
}

CASE(a_parent_domain_may_allow_unprotected_memory, EXACT | SOLO)
{
    // rdma-core 65 names the bit IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC.
    struct ibv_parent_domain_init_attr attr = {.pd = MADE(ibv_alloc_pd(device())), .comp_mask = 1 << 2};
    OK(ibv_dealloc_pd(MADE(ibv_alloc_parent_domain(device(), &attr))));
    OK(ibv_dealloc_pd(attr.pd));
}

static uint64_t device_clock(void)
{
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(device(), &values));
    return values.raw_clock.tv_sec * 1000000000 + values.raw_clock.tv_nsec;
}

CASE(a_completion_has_the_time_of_its_arrival, EXACT | SOLO | MANUAL)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = 1,
        .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    };
    struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(device(), &attr));
    struct end timed = *lone_end();
    timed.recv_cq = ibv_cq_ex_to_cq(cq);
    struct end *e = lone_end(.beside = &timed);
    raise_to(e, IBV_QPS_INIT);
    post_receive(e, 1, 0, 8);
    uint64_t before = device_clock();
    OK(move_to(e, IBV_QPS_ERR));
    uint64_t after = device_clock();
    OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
    CHECK(before <= ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) <= after);
    CHECK(llabs(time(NULL) - (time_t)(ibv_wc_read_completion_wallclock_ns(cq) / 1000000000)) <= TIME_LIMIT);
    ibv_end_poll(cq);
    destroy_qp(e);
    OK(ibv_destroy_cq(timed.recv_cq));
}

CASE(wall_clock_times_are_steady_and_in_order, EXACT | SOLO | MANUAL)
{
    struct ibv_cq_init_attr_ex attr = {.cqe = 1024, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
    struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(device(), &attr));
    struct end timed = *lone_end();
    timed.recv_cq = ibv_cq_ex_to_cq(cq);
    struct end *e = lone_end(.beside = &timed, .depth = 1024);
    raise_to(e, IBV_QPS_INIT);
    REPEAT(i, 1024)
        post_receive(e, i, 0, 8);
    OK(move_to(e, IBV_QPS_ERR));
    uint64_t last = 0;
    REPEAT(i, 1024) {
        OK(i ? ibv_next_poll(cq) : ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
        CHECK(ibv_wc_read_completion_wallclock_ns(cq) >= last);
        last = ibv_wc_read_completion_wallclock_ns(cq);
        EQ(ibv_wc_read_completion_wallclock_ns(cq), last);
    }
    ibv_end_poll(cq);
    destroy_qp(e);
    OK(ibv_destroy_cq(timed.recv_cq));
}
