/* A busy QP's own ring on shared memory, and going back to packets in mid-stream. */
#include "suite.h"

#include <signal.h>
#include <stdio.h>

#define DEEP .depth = 512, .cq_size = 1024
#define BURST 256

/* The memory that this process touches in QP rings, its own and its peer's. */
static unsigned ring_kib(void)
{
    FILE *maps = MADE(fopen("/proc/self/smaps", "r"));
    char line[512];
    unsigned total = 0, kib;
    for (bool is_ring = false; fgets(line, sizeof line, maps);) {
        is_ring |= strstr(line, "softverbs-qp-rings") != NULL;
        if (is_ring && sscanf(line, "Rss: %u", &kib) == 1)
            total += kib, is_ring = false;
    }
    fclose(maps);
    return total;
}

/* Adds 0 to a word of the peer's many times. No direct route carries an atomic. */
static void burst(struct end *e)
{
    REPEAT(i, BURST - 1)
        post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .unsignalled = true);
    perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8);
}

/* Both sides call it. The client's requests go by a ring afterwards. */
static struct end *promoted(struct end *e)
{
    if (client)
        UNTIL((burst(e), ring_kib() > 0));
    barrier();
    return e;
}

static uint64_t *word(struct end *e, unsigned index) { return (uint64_t *)e->buf + index; }

static void send_numbered(struct end *e, unsigned number)
{
    *word(e, number) = number;
    post(e, IBV_WR_SEND, .id = number, .at = 8 * number, .length = 8);
}

static void receive_numbered(struct end *e, unsigned number)
{
    EQ(received(e, number).byte_len, 8);
    EQ(*word(e, number), number);
}

CASE(an_error_in_mid_stream_falls_on_its_own_request, SHM)
{
    struct end *e = promoted(pair(DEEP));
    REPEAT(i, server ? 120 : 0)
        post_receive(e, i, 8 * i, 8);
    barrier();
    if (server) {
        REPEAT(i, 100)
            receive_numbered(e, i);
        async_event(e, IBV_EVENT_QP_ACCESS_ERR, e->qp);
        receive_ends(e, 100, IBV_WC_WR_FLUSH_ERR);
        return;
    }
    e->peer.rkey ^= 1;
    REPEAT(i, 120)
        i == 100 ? post(e, IBV_WR_RDMA_WRITE, .id = i, .length = 8) : send_numbered(e, i);
    REPEAT(i, 120)
        send_ends(e, i, i < 100 ? IBV_WC_SUCCESS : i == 100 ? IBV_WC_REM_ACCESS_ERR : IBV_WC_WR_FLUSH_ERR);
}

CASE(a_stream_that_runs_out_of_receives_goes_on_in_order, SHM)
{
    struct end *e = promoted(pair(DEEP, .rnr_timer = 1));
    REPEAT(i, client ? 500 : 0)
        send_numbered(e, i);
    REPEAT(i, 500) {
        REPEAT(k, server && i % 50 == 0 ? 50 : 0)
            post_receive(e, i + k, 8 * (i + k), 8);
        client ? (void)sent(e, i) : receive_numbered(e, i);
    }
}

/* The first burst makes the QP wait for its requests to complete, so that it can be promoted. */
CASE(a_qp_that_ceases_to_be_busy_while_it_waits_goes_on, SHM)
{
    promoted(pair(DEEP));
    struct end *e = pair(DEEP);
    REPEAT(i, client ? 400 : 0) {
        send_numbered(e, i);
        if (i >= 300 && i % 32 == 0)
            stays_empty(e->send_cq);
    }
    barrier();
    REPEAT(i, server ? 400 : 0)
        post_receive(e, i, 8 * i, 8);
    REPEAT(i, 400)
        client ? (void)sent(e, i) : receive_numbered(e, i);
}

CASE(requests_to_a_stopped_peer_time_out_when_the_port_goes_down, SHM)
{
    struct end *e = promoted(pair(DEEP, HASTY));
    if (server)
        return freeze();
    barrier();
    post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 1, .length = 8);
    command("link down 1");
    send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
    barrier();
}

/* Draining the send queue takes the QP back to packets, with requests outstanding. */
CASE(each_atomic_counts_once_as_the_path_changes, SHM)
{
    struct end *e = pair(DEEP);
    *word(e, 0) = 0;
    promoted(e);
    REPEAT(round, client ? 40 : 0) {
        REPEAT(i, BURST)
            post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = i, .at = 8 * i, .length = 8, .compare_add = 1);
        if (round % 4 == 0) {
            OK(move_to(e, IBV_QPS_SQD));
            UNTIL(!query(e).sq_draining);
            OK(move_to(e, IBV_QPS_RTS));
        }
        REPEAT(i, BURST) {
            sent(e, i);
            EQ(*word(e, i), round * BURST + i);
        }
    }
    barrier();
    if (server)
        EQ(*word(e, 0), 40 * BURST);
}

CASE(both_ends_report_the_psns_that_packets_would_have, SHM)
{
    struct end *e = promoted(pair(DEEP));
    const struct ibv_qp_attr before = query(e);
    if (server)
        post_receive(e, 1, 0, 5000);
    barrier();
    client ? perform(e, IBV_WR_SEND, .length = 5000) : received(e, 1);
    const struct ibv_qp_attr after = query(e);
    EQ((client ? after.sq_psn - before.sq_psn : after.rq_psn - before.rq_psn) & 0xFFFFFF, 5);
}

CASE(a_send_completes_before_its_reply, SHM)
{
    struct end *e = promoted(pair(DEEP));
    post_receive(e, 1, 0, 8);
    barrier();
    REPEAT(i, 2000) {
        if (client)
            post(e, IBV_WR_SEND, .id = 2, .length = 8);
        received(e, 1);
        post_receive(e, 1, 0, 8);
        struct ibv_wc wc;
        if (client || i > 0)
            EQ(ibv_poll_cq(e->send_cq, 1, &wc), 1);
        if (server)
            post(e, IBV_WR_SEND, .id = 2, .length = 8);
    }
    if (server)
        sent(e, 2);
}

CASE(a_fault_that_is_added_meets_a_promoted_qp, SHM)
{
    struct end *e = promoted(pair(DEEP, HASTY));
    if (server)
        command("fault add partition");
    barrier();
    if (client) {
        post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
    }
}

CASE(a_killed_peer_fails_the_stream_and_frees_the_rings, SHM)
{
    if (server)
        become_mortal();
    struct end *e = promoted(pair(DEEP, HASTY));
    if (server)
        raise(SIGKILL);
    barrier();
    REPEAT(i, 3)
        send_numbered(e, i);
    REPEAT(i, 3)
        send_ends(e, i, i == 0 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR);
    UNTIL(ring_kib() == 0);
}

CASE(an_idle_qp_gives_its_ring_back, SHM)
{
    struct end *e = promoted(pair(DEEP));
    UNTIL(ring_kib() == 0);
    barrier();
    works(promoted(e));
}

/* Both sides call it. The client's datagrams go by a ring afterwards. */
static struct end *promoted_datagrams(void)
{
    struct end *e = pair(DEEP, .type = IBV_QPT_UD);
    for (bool has_ring = false; !has_ring;) {
        REPEAT(i, server ? BURST : 0)
            post_receive(e, 1, 0, GRH_SIZE);
        barrier();
        REPEAT(i, BURST)
            client ? perform(e, IBV_WR_SEND) : received(e, 1);
        has_ring = ring_kib() > 0;
        server ? TELL(has_ring) : HEAR(has_ring);
    }
    return e;
}

static void post_datagram_receives(struct end *e, unsigned count)
{
    REPEAT(i, server ? count : 0)
        post_receive(e, i, 64 * i, 64);
    barrier();
}

static void receive_numbered_datagram(struct end *e, unsigned number)
{
    EQ(received(e, number).byte_len, GRH_SIZE + 8);
    EQ(*word(e, (64 * number + GRH_SIZE) / 8), number);
}

/* Another address handle, or a change of the QP, takes datagrams back to packets. */
CASE(datagrams_keep_their_order_as_the_path_changes, SHM)
{
    struct end *e = promoted_datagrams();
    struct ibv_ah_attr path = path_to(e->peer.gid);
    path.grh.hop_limit ^= 2;
    path.is_global = 1;
    struct ibv_ah *const first = e->ah, *const second = MADE(ibv_create_ah(e->pd, &path));
    REPEAT(round, 20) {
        post_datagram_receives(e, 500);
        REPEAT(i, client ? 500 : 0) {
            e->ah = round % 2 && i == 20 * round ? second : first;
            send_numbered(e, i);
            sent(e, i);
            if (round % 4 == 2 && i == 20 * round)
                OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qkey = QKEY}, IBV_QP_QKEY));
        }
        REPEAT(i, server ? 500 : 0)
            receive_numbered_datagram(e, i);
    }
    OK(ibv_destroy_ah(second));
}

CASE(a_ring_of_datagrams_follows_its_receivers_qkey, SHM)
{
    struct end *e = promoted_datagrams();
    if (server)
        OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qkey = 7}, IBV_QP_QKEY));
    post_datagram_receives(e, 1);
    if (client) {
        perform(e, IBV_WR_SEND, .length = 3);
        e->shape.qkey = 7;
        send_numbered(e, 0);
    } else {
        receive_numbered_datagram(e, 0);
    }
}

CASE(a_ring_of_datagrams_outlasts_a_reset_of_its_receiver, SHM)
{
    struct end *e = promoted_datagrams();
    if (server)
        OK(move_to(e, IBV_QPS_RESET));
    barrier();
    if (client)
        perform(e, IBV_WR_SEND, .length = 3);
    barrier();
    if (server) {
        stays_empty(e->recv_cq);
        raise_to(e, IBV_QPS_RTS);
    }
    post_datagram_receives(e, 1);
    client ? send_numbered(e, 0) : receive_numbered_datagram(e, 0);
}

/* More than the ring holds. */
static void send_many_datagrams(struct end *e)
{
    REPEAT(i, 4 * BURST)
        perform(e, IBV_WR_SEND, .length = 8);
}

CASE(datagrams_to_a_stopped_receiver_still_complete, SHM)
{
    struct end *e = promoted_datagrams();
    if (server)
        return freeze();
    barrier();
    send_many_datagrams(e);
    barrier();
}

CASE(datagrams_to_a_killed_receiver_complete_and_free_the_ring, SHM)
{
    if (server)
        become_mortal();
    struct end *e = promoted_datagrams();
    if (server)
        raise(SIGKILL);
    barrier();
    send_many_datagrams(e);
    UNTIL(ring_kib() == 0);
}

/* Both sides call it. With allocated buffers, the client's access to the server's region then stands. */
static struct end *written_often(void)
{
    struct end *e = promoted(pair(DEEP, HASTY));
    REPEAT(i, client ? 1000 : 0)
        perform(e, IBV_WR_RDMA_WRITE, .length = 8);
    barrier();
    fill(e->buf, 8, client);
    barrier();
    return e;
}

static void check_shut_out(struct end *e, enum ibv_wc_status status)
{
    barrier();
    if (client) {
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
        send_ends(e, 1, status);
    }
    barrier();
    FILLED(e->buf, 8, client);
}

CASE(a_busy_key_dies_with_its_region, SHM)
{
    struct end *e = written_often();
    if (server) {
        OK(ibv_dereg_mr(e->mr));
        e->mr = MADE(ibv_reg_mr(e->pd, e->buf, 8, IBV_ACCESS_LOCAL_WRITE));
    }
    check_shut_out(e, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_busy_key_ends_where_its_region_does, SHM)
{
    struct end *e = written_often();
    e->peer.address += e->shape.size - 7;
    check_shut_out(e, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_busy_key_is_shut_out_by_its_qps_error, SHM)
{
    struct end *e = written_often();
    if (server)
        OK(move_to(e, IBV_QPS_ERR));
    check_shut_out(e, IBV_WC_RETRY_EXC_ERR);
}

/* Large messages go by reference. Behind a Send, Writes and Reads do not take the direct route. */
CASE(large_messages_of_every_kind_arrive_whole_and_in_order, SHM)
{
    const size_t room = 3 * MIB, lengths[] = {16 * KIB, 32 * KIB + 1, 100003, MIB + 5, 2 * MIB + 4099};
    struct end *e = promoted(pair(DEEP, .size = 3 * room));
    REPEAT(round, 4 * COUNT(lengths)) {
        const size_t length = lengths[round % COUNT(lengths)], at = round % 11, to = at + round / 17;
        struct ibv_sge list[] = {span(e, 0, 13), span(e, 13, 50000), span(e, 50013, room - 50013)};
        doing("%zu bytes from %zu to %zu", length, at, to);
        memset(e->buf, UNTOUCHED, 3 * room);
        if (server)
            round % 2 ? OK(post_receive_list(e, 1, list, 3)) : post_receive(e, 1, 0, room);
        barrier();
        if (client) {
            fill(e->buf + at, length, round);
            post(e, IBV_WR_SEND, .at = at, .length = length, .unsignalled = true);
            post(e, IBV_WR_RDMA_WRITE, .at = at, .to = room + to, .length = length, .unsignalled = true);
            post(e, IBV_WR_RDMA_READ, .at = room + at, .to = room + to, .length = length, .unsignalled = true);
            perform(e, IBV_WR_RDMA_WRITE, .at = room + at, .to = 2 * room + to, .length = length,
                    .flags = IBV_SEND_FENCE);
        } else {
            EQ(received(e, 1).byte_len, length);
        }
        barrier();
        REPEAT(part, server ? 3 : 0) {
            const uint8_t *start = e->buf + (part ? part * room + to : 0);
            FILLED(start, length, round);
            PRISTINE(start + length, 8);
        }
    }
}

/* The responder finds the requests only when their QP has been reset and connected again. */
CASE(a_reset_takes_back_the_buffers_of_large_requests, SHM)
{
    struct end *e = promoted(pair(DEEP, .size = 2 * MIB));
    if (server) {
        fill(e->buf, 2 * MIB, 1);
        post_receive(e, 1, 0, 8);
        freeze();
        sleep_ms(QUIET_MS);
        return barrier();
    }
    barrier();
    post(e, IBV_WR_SEND, .unsignalled = true);
    post(e, IBV_WR_RDMA_READ, .at = MIB, .length = MIB);
    OK(move_to(e, IBV_QPS_RESET));
    raise_to(e, IBV_QPS_RTS);
    memset(e->buf + MIB, UNTOUCHED, MIB);
    barrier();
    barrier();
    PRISTINE(e->buf + MIB, MIB);
}
