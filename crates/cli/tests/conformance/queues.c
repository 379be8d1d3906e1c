/* Queue accounting, lists of requests, and the ibv_wr_* interface. */
#include "suite.h"

CASE(unsignalled_requests_fill_the_send_queue, EXACT)
{
    struct end *e = pair(.depth = 8);
    if (server)
        return;
    REPEAT(i, e->cap.max_send_wr)
        post(e, IBV_WR_RDMA_WRITE, .length = 8, .unsignalled = true);
    stays_empty(e->send_cq);
    EQ(try_post(e, IBV_WR_RDMA_WRITE, .length = 8), ENOMEM);
}

CASE(polling_a_completion_frees_the_slots_before_it, EXACT)
{
    struct end *e = pair(.depth = 8, .channel = true);
    REPEAT(round, client ? 3 : 0) {
        OK(ibv_req_notify_cq(e->send_cq, 0));
        REPEAT(i, e->cap.max_send_wr)
            post(e, IBV_WR_RDMA_WRITE, .id = i, .unsignalled = i + 1 < e->cap.max_send_wr);
        struct ibv_cq *cq;
        void *context;
        OK(ibv_get_cq_event(e->channel, &cq, &context));
        ibv_ack_cq_events(cq, 1);
        EQ(try_post(e, IBV_WR_RDMA_WRITE), ENOMEM);
        sent(e, e->cap.max_send_wr - 1);
    }
}

CASE(signal_all_overrides_the_flag, ANY)
{
    struct end *e = pair(.signal_all = true);
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = 8, .unsignalled = true);
}

CASE(the_receive_queue_holds_its_depth, EXACT)
{
    struct end *e = pair(.depth = 5);
    REPEAT(i, e->cap.max_recv_wr)
        post_receive(e, i, 0, 8);
    EQ(try_receive(e, 99, 0, 8), ENOMEM);
}

CASE(too_many_entries_are_refused, EXACT)
{
    struct end *e = pair(.sge = 2, .inline_size = 0);
    struct ibv_sge list[64];
    EACH(sge, list)
        *sge = span(e, 0, 1);
    EQ(try_post(e, IBV_WR_SEND, .list = list, .entries = e->cap.max_send_sge + 1), EINVAL);
    EQ(post_receive_list(e, 1, list, e->cap.max_recv_sge + 1), EINVAL);
    works(e);
}

CASE(a_send_list_stops_at_the_bad_request, ANY)
{
    struct end *e = pair();
    if (server)
        return;
    struct ibv_sge sges[4];
    struct ibv_send_wr list[4], *bad;
    REPEAT(i, 4) {
        struct work work = {IBV_WR_RDMA_WRITE, .id = i, .length = 8};
        list[i] = request(e, work, &sges[i]);
        list[i].next = i < 3 ? &list[i + 1] : NULL;
    }
    list[2].send_flags |= IBV_SEND_INLINE;
    sges[2].length = e->cap.max_inline_data + 1;
    EQ(ibv_post_send(e->qp, list, &bad), EINVAL);
    CHECK(bad == &list[2]);
    sent(e, 0);
    sent(e, 1);
    perform(e, IBV_WR_RDMA_WRITE);
}

CASE(a_receive_list_stops_when_the_queue_is_full, ANY)
{
    struct end *e = pair(.depth = 3);
    struct ibv_recv_wr list[64], *bad;
    REPEAT(i, COUNT(list))
        list[i] = (struct ibv_recv_wr){i, .next = i + 1 < COUNT(list) ? &list[i + 1] : NULL};
    EQ(ibv_post_recv(e->qp, list, &bad), ENOMEM);
    EQ(bad - list, e->cap.max_recv_wr);
    barrier();
    REPEAT(i, 3)
        client ? perform(e, IBV_WR_SEND) : received(e, i);
}

CASE(one_poll_returns_several_completions_in_order, ANY)
{
    struct end *e = pair();
    if (server)
        return;
    struct ibv_wc wcs[11] = {[10].wr_id = 99};
    REPEAT(i, 20)
        post(e, i % 3 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, .id = i, .length = 100);
    for (unsigned next = 0; next < 20;) {
        int count;
        UNTIL(count = ibv_poll_cq(e->send_cq, 10, wcs));
        CHECK(count > 0 && count <= 10 && wcs[10].wr_id == 99);
        REPEAT(i, (unsigned)count)
            CHECK(wcs[i].wr_id == next++ && wcs[i].status == IBV_WC_SUCCESS);
    }
}

CASE(resizing_a_cq_keeps_its_completions, MANUAL)
{
    struct end *e = pair(.cq_size = 4);
    REPEAT(i, 20)
        post_receive(e, i, 0, 0);
    barrier();
    REPEAT(i, 20) {
        if (i == 4) {
            barrier();
            OK(ibv_resize_cq(e->recv_cq, 64));
            CHECK(e->recv_cq->cqe >= 64);
            barrier();
        }
        if (client)
            perform(e, IBV_WR_SEND);
    }
    REPEAT(i, server ? 20 : 0)
        received(e, i);
    EQ(ibv_resize_cq(e->recv_cq, 0), EINVAL);
}

CASE(many_qps_overrun_a_small_cq, MANUAL | EXACT)
{
    struct end *ends[4];
    REPEAT(i, COUNT(ends))
        ends[i] = pair(.cq_size = 2, .beside = i ? ends[0] : NULL);
    if (server)
        return;
    struct ibv_cq *cq = ends[0]->send_cq;
    REPEAT(i, (unsigned)cq->cqe + 8)
        CHECK(try_post(ends[i % COUNT(ends)], IBV_WR_RDMA_WRITE) >= 0);
    async_event(ends[0], IBV_EVENT_CQ_ERR, cq);

    struct ibv_async_event event;
    CHECK(readable(device()->async_fd, TIME_LIMIT * 1000));
    OK(ibv_get_async_event(device(), &event));
    EQ(event.event_type, IBV_EVENT_QP_FATAL);
    EQ(state_of(event.element.qp->qp_context), IBV_QPS_ERR);
    ibv_ack_async_event(&event);
    struct ibv_wc wc;
    UNTIL(ibv_poll_cq(cq, 1, &wc) <= 0);
}

static void add_write(struct end *e, uint64_t id, size_t to)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, e->peer.rkey, e->peer.address + to);
}

CASE(the_smallest_queue_is_wholly_usable_through_ibv_wr, EXACT)
{
    struct end *e = pair(.wr_api = true, .depth = 1);
    struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(e->qp));
    REPEAT(round, client ? 3 : 0) {
        ibv_wr_start(qp);
        REPEAT(i, e->cap.max_send_wr) {
            add_write(e, i, 0);
            ibv_wr_set_sge(qp, e->mr->lkey, (uintptr_t)e->buf, 8);
        }
        OK(ibv_wr_complete(qp));
        REPEAT(i, e->cap.max_send_wr)
            sent(e, i);
    }
}

CASE(an_overlong_inline_list_spoils_only_its_batch, EXACT)
{
    struct end *e = pair(.wr_api = true);
    struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(e->qp));
    if (client) {
        const size_t most = e->cap.max_inline_data;
        struct ibv_data_buf fits[] = {{e->buf, 10}, {e->buf + 10, 30}};
        struct ibv_data_buf overflows[] = {{e->buf, most}, {e->buf, most}};
        fill(e->buf, 40, 1);
        ibv_wr_start(qp);
        add_write(e, 1, 0);
        ibv_wr_set_inline_data_list(qp, 2, fits);
        OK(ibv_wr_complete(qp));

        ibv_wr_start(qp);
        add_write(e, 2, 40);
        ibv_wr_set_inline_data_list(qp, 2, overflows);
        CHECK(ibv_wr_complete(qp) > 0);

        ibv_wr_start(qp);
        add_write(e, 3, 40);
        ibv_wr_set_inline_data(qp, e->buf, 8);
        ibv_wr_abort(qp);
        sent(e, 1);
    }
    works(e);
    FILLED(e->buf, 40, 1);
    PRISTINE(e->buf + 40, 8);
}
