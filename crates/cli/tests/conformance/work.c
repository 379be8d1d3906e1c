/* Posting work and awaiting completions and events. */
#include "suite.h"

struct ibv_sge span(const struct end *e, size_t at, size_t length)
{
    return (struct ibv_sge){(uintptr_t)e->buf + at, length, e->mr->lkey};
}

struct ibv_send_wr request(const struct end *e, struct work work, struct ibv_sge *storage)
{
    *storage = span(e, work.at, work.length);
    struct ibv_send_wr wr = {
        .wr_id = work.id,
        .sg_list = work.list ?: storage,
        .num_sge = work.list ? work.entries : work.length > 0,
        .opcode = work.opcode,
        .send_flags = work.flags | (work.unsignalled ? 0 : IBV_SEND_SIGNALED),
        .imm_data = htonl(work.imm),
    };
    if (e->shape.type == IBV_QPT_UD) {
        wr.wr.ud.ah = e->ah;
        wr.wr.ud.remote_qpn = e->peer.qpn;
        wr.wr.ud.remote_qkey = e->shape.qkey;
    } else if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.remote_addr = e->peer.address + work.to;
        wr.wr.atomic.rkey = e->peer.rkey;
        wr.wr.atomic.compare_add = work.compare_add;
        wr.wr.atomic.swap = work.swap;
    } else {
        wr.wr.rdma.remote_addr = e->peer.address + work.to;
        wr.wr.rdma.rkey = e->peer.rkey;
    }
    return wr;
}

int post_work(struct end *e, struct work work)
{
    struct ibv_sge sge;
    struct ibv_send_wr wr = request(e, work, &sge), *bad = NULL;
    int error = ibv_post_send(e->qp, &wr, &bad);
    CHECK(!error || bad == &wr);
    return error;
}

void check_refused(WHERE, struct end *e, struct work work)
{
    int error = post_work(e, work);
    if (error < 0 || (!error && next_completion(file, line, e->send_cq).status == IBV_WC_SUCCESS))
        fail_at(file, line, "the request was not refused: posting returned %d", error);
}

int post_receive_list(struct end *e, uint64_t id, struct ibv_sge *list, int entries)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list, .num_sge = entries}, *bad = NULL;
    int error = e->srq ? ibv_post_srq_recv(e->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad);
    CHECK(!error || bad == &wr);
    return error;
}

int try_receive(struct end *e, uint64_t id, size_t at, size_t length)
{
    if (has(IWARP) && !has(EXACT))
        length = length ?: 1; /* siw refuses a receive with no entries */
    struct ibv_sge sge = span(e, at, length);
    return post_receive_list(e, id, &sge, length > 0);
}

struct ibv_wc next_completion(WHERE, struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    for (double start = now(); !(count = ibv_poll_cq(cq, 1, &wc));)
        keep_waiting(file, line, "a completion", start);
    check_equal(file, line, "ibv_poll_cq", count, 1);
    return wc;
}

struct ibv_wc expect_completion(WHERE, struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc wc = next_completion(file, line, cq);
    if (wc.wr_id != id || wc.status != status)
        fail_at(file, line, "request %lu ended with \"%s\", expected %lu with \"%s\"", wc.wr_id,
                ibv_wc_status_str(wc.status), id, ibv_wc_status_str(status));
    return wc;
}

void check_idle(WHERE, struct ibv_cq *cq)
{
    struct ibv_wc wc;
    for (double start = now(); now() - start < QUIET_MS / 1e3; sleep_ms(1))
        if (ibv_poll_cq(cq, 1, &wc))
            fail_at(file, line, "request %lu ended with \"%s\", expected no completion", wc.wr_id,
                    ibv_wc_status_str(wc.status));
}

void expect_event(WHERE, struct end *e, enum ibv_event_type type, const void *element)
{
    struct ibv_async_event event;
    if (!readable(e->pd->context->async_fd, TIME_LIMIT * 1000))
        fail_at(file, line, "timed out waiting for \"%s\"", ibv_event_type_str(type));
    OK(ibv_get_async_event(e->pd->context, &event));
    if (event.event_type != type || event.element.qp != element)
        fail_at(file, line, "event \"%s\" on %p, expected \"%s\" on %p",
                ibv_event_type_str(event.event_type), event.element.qp, ibv_event_type_str(type),
                element);
    ibv_ack_async_event(&event);
}

void check_works(WHERE, struct end *e)
{
    static unsigned seed;
    const size_t length = 200, header = e->shape.type == IBV_QPT_UD ? GRH_SIZE : 0;
    const size_t inbox = e->shape.size - 256, outbox = inbox - 256;
    fill(e->buf + outbox, length, ++seed);
    post_receive(e, 0xEC, inbox, 256);
    unsigned peer_seed;
    TELL(seed);
    hear(file, line, &peer_seed, sizeof peer_seed);
    if (client)
        post(e, IBV_WR_SEND, .id = 0xEC, .at = outbox, .length = length);
    struct ibv_wc wc = expect_completion(file, line, e->recv_cq, 0xEC, IBV_WC_SUCCESS);
    check_equal(file, line, "byte_len", wc.byte_len, header + length);
    check_filled(file, line, e->buf + inbox + header, length, peer_seed);
    if (server)
        post(e, IBV_WR_SEND, .id = 0xEC, .at = outbox, .length = length);
    expect_completion(file, line, e->send_cq, 0xEC, IBV_WC_SUCCESS);
    barrier_at(file, line);
}
