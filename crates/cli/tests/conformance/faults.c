/* softverbs' injected faults, as a program sees them. */
#include "suite.h"

#include <stdio.h>

#define DATAGRAMS .type = IBV_QPT_UD, .depth = 128, .size = 64 * KIB
#define CELL 128
/* Sent once the faults have been cleared. */
#define LAST 0xFFFF

void inject(bool here, const char *faults)
{
    OK(setenv("SOFTVERBS_SEED", "7", 1));
    if (here)
        OK(setenv("SOFTVERBS_FAULT", faults, 1));
}

void command(const char *words)
{
    char line[200];
    snprintf(line, sizeof line, "softverbs %s --pid %d", words, getpid());
    OK(system(line));
}

/* ---- Packets ---- */

/* The client sends datagrams numbered from 1. The server returns the numbers as they came. */
static unsigned numbers_that_arrive(struct end *e, unsigned count, unsigned *seen)
{
    unsigned arrived = 0;
    REPEAT(i, server ? 100 : 0)
        post_receive(e, i, i * CELL, CELL);
    barrier();
    REPEAT(i, client ? count : 0) {
        *(unsigned *)(e->buf + i * CELL) = i + 1;
        post(e, IBV_WR_SEND, .id = i, .at = i * CELL, .length = sizeof(unsigned));
    }
    REPEAT(i, client ? count : 0)
        sent(e, i);
    barrier();
    command("fault clear");
    barrier();
    if (client) {
        *(unsigned *)e->buf = LAST;
        perform(e, IBV_WR_SEND, .length = sizeof(unsigned));
    }
    for (; server; arrived++) {
        received(e, arrived);
        if ((seen[arrived] = *(unsigned *)(e->buf + arrived * CELL + GRH_SIZE)) == LAST)
            break;
    }
    return arrived;
}

static void check_arrivals(bool here, const char *faults, const char *expected)
{
    unsigned seen[100];
    char text[100] = "";
    inject(here, faults);
    unsigned count = numbers_that_arrive(pair(DATAGRAMS), 6, seen);
    REPEAT(i, count)
        sprintf(text + strlen(text), "%u", seen[i]);
    if (server && strcmp(text, expected))
        FAIL("the datagrams %s arrived, expected %s", text, expected);
}

CASE(loss_by_count, UD | EXACT) { check_arrivals(client, "loss,every=3", "1245"); }

CASE(loss_on_the_way_in, UD | EXACT)
{
    check_arrivals(server, "loss,dir=in,nth=2,count=2", "1456");
}

CASE(duplication, UD | EXACT) { check_arrivals(client, "duplicate,nth=2", "1223456"); }

CASE(corruption_is_caught, UD | EXACT) { check_arrivals(client, "corrupt,skip=4", "1234"); }

CASE(a_late_packet_is_overtaken, UD | EXACT) { check_arrivals(client, "delay=1h,nth=1", "234561"); }

CASE(other_scopes_are_spared, UD | EXACT)
{
    check_arrivals(client, "loss,qp=2; loss,peer=192.0.2.1; loss,port=2; loss,device=other",
                   "123456");
}

CASE(its_own_scope_is_struck, UD | EXACT)
{
    char faults[100];
    sprintf(faults, "loss,nth=1,qp=1,port=1,device=%s,peer=%s", device_name,
            inet_ntoa(((struct sockaddr_in *)&peer_address)->sin_addr));
    check_arrivals(client, faults, "23456");
}

/* The delay keeps the packet that is to be overtaken from giving up its wait. */
CASE(reordering, UD | EXACT) { check_arrivals(client, "reorder,nth=3; delay=1h", "124356"); }

CASE(the_seed_decides, UD | EXACT)
{
    const char *seeds[] = {"1", "1", "2"};
    unsigned seen[3][100] = {0};
    REPEAT(i, 3) {
        struct end *e = pair(DATAGRAMS);
        char words[100];
        sprintf(words, "fault add loss=50%% --seed %s", seeds[i]);
        if (client)
            command(words);
        unsigned count = numbers_that_arrive(e, 64, seen[i]);
        CHECK(client || (count > 16 && count < 48));
    }
    CHECK(client || !memcmp(seen[0], seen[1], sizeof *seen));
    CHECK(client || memcmp(seen[0], seen[2], sizeof *seen));
}

CASE(a_flipped_bit_is_not_caught, MANUAL | EXACT)
{
    inject(client, "bitflip,nth=1");
    struct end *e = pair();
    unsigned flipped = 0;
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = 100);
    barrier();
    REPEAT(i, 100)
        flipped += __builtin_popcount(e->buf[i] ^ UNTOUCHED);
    EQ(flipped, server);
}

CASE(a_reliable_connection_survives_a_bad_network, EXACT)
{
    const size_t length = 100 * KIB;
    struct end *e = pair(.size = 3 * length);
    command(has(IWARP) ? "fault add loss=20%,delay=100us,dir=both"
            : client   ? "fault add loss=3%,duplicate=3%,reorder=3%,corrupt=1%,dir=both"
                       : "fault add delay=50us");
    barrier();
    REPEAT(i, client ? 4 : 0) {
        fill(e->buf, length, i);
        perform(e, IBV_WR_RDMA_WRITE, .length = length);
        perform(e, IBV_WR_RDMA_READ, .at = length, .length = length);
        FILLED(e->buf + length, length, i);
        perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .to = 2 * length, .length = 8, .compare_add = 1);
        EQ(*(int64_t *)e->buf, (int64_t)i - 1);
    }
}

/* Returns how long a Read of `length` bytes takes with `words` run at the server. */
static double time_a_read(const char *words, size_t length)
{
    struct end *e = pair(.size = length);
    if (server)
        command(words);
    barrier();
    double start = now();
    if (client)
        perform(e, IBV_WR_RDMA_READ, .length = length);
    barrier();
    return now() - start;
}

CASE(delay, EXACT) { CHECK(time_a_read("fault add delay=50ms,dir=both", 8) >= 0.1 || server); }

CASE(a_rate_limit, EXACT) { CHECK(time_a_read("fault add rate=2MB/s", 200000) >= 0.09 || server); }

CASE(a_partition_heals_in_its_time, EXACT)
{
    double start = now();
    time_a_read("fault add partition,for=200ms", 8);
    CHECK(now() - start >= 0.2 || client);
}

/* Only the side with the fault knows of it, so over the wire the other must be told to be brief. */
static void check_partition(bool here, const char *words, bool arrives)
{
    if (!here && !has(SHM))
        specified_timeouts();
    struct end *e = pair(HASTY);
    memset(e->buf, client ? 1 : UNTOUCHED, 16 * KIB);
    if (here)
        command(words);
    barrier();
    if (client) {
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 16 * KIB);
        send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
    }
    barrier();
    if (server && arrives)
        UNTIL(*(volatile uint8_t *)e->buf == 1);
    else if (server)
        PRISTINE(e->buf, 16 * KIB);
}

CASE(a_partition_both_ways, MANUAL | EXACT) { check_partition(client, "fault add partition", 0); }

CASE(a_deaf_target, MANUAL | EXACT) { check_partition(server, "fault add partition=in", 0); }

CASE(a_mute_target, MANUAL | EXACT) { check_partition(server, "fault add partition=out", 1); }

CASE(a_partition_breaks_a_stream, IWARP | EXACT)
{
    specified_timeouts();
    struct end *e = pair();
    if (client) {
        command("fault add partition=in");
        post(e, IBV_WR_RDMA_READ, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
    }
    cm_event(DISCONNECTED);
}

CASE(corruption_ends_a_stream, IWARP | EXACT)
{
    struct end *e = pair();
    memset(e->buf, client ? 1 : UNTOUCHED, 100);
    if (client) {
        command("fault add corrupt");
        post(e, IBV_WR_RDMA_WRITE, .length = 100);
    }
    cm_event(DISCONNECTED);
    CHECK(client || *e->buf == UNTOUCHED);
}

/* ---- Verbs ---- */

CASE(queries_fail, SOLO | EXACT)
{
    inject(true, "fail=query_device:EIO,every=2; fail=query_port:EIO,nth=1; fail=query_gid:EIO,nth=1;"
                 "fail=query_pkey:EIO; fail=query_qp:EIO; fail=query_srq:EIO");
    struct ibv_device_attr_ex attr;
    struct ibv_port_attr port;
    union ibv_gid gid;
    REPEAT(i, 2)
        EQ(ibv_query_device(device(), &attr.orig_attr), i ? EIO : 0);
    REPEAT(i, 2)
        EQ(ibv_query_device_ex(device(), NULL, &attr), i ? EIO : 0);
    REPEAT(i, 2)
        EQ(ibv_query_port(device(), 1, &port), i ? 0 : EIO);
    FAILS_WITH(ibv_query_gid(device(), 1, 0, &gid), EIO);
    OK(ibv_query_gid(device(), 1, 0, &gid));
    FAILS_WITH(ibv_query_pkey(device(), 1, 0, &(__be16){0}), EIO);
    struct end *e = lone_end(.srq = true);
    EQ(ibv_query_qp(e->qp, &(struct ibv_qp_attr){0}, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}), EIO);
    EQ(ibv_query_srq(e->srq, &(struct ibv_srq_attr){0}), EIO);
}

CASE(the_nth_call_fails, SOLO | EXACT)
{
    inject(true, "fail=reg_mr:EFAULT,nth=3; fail=dereg_mr:EBUSY,nth=1; fail=post_recv,every=2;"
                 "fail=post_send:EAGAIN; fail=poll_cq:EIO,nth=1; fail=rdma_listen:EACCES");
    struct end *e = lone_end();
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, e->buf, 8, 0));
    struct ibv_wc wc;
    NULL_WITH(ibv_reg_mr(e->pd, e->buf, 8, 0), EFAULT);
    EQ(ibv_dereg_mr(mr), EBUSY);
    OK(ibv_dereg_mr(mr));
    OK(ibv_dereg_mr(MADE(ibv_reg_mr(e->pd, e->buf, 8, 0))));
    raise_to(e, IBV_QPS_INIT);
    REPEAT(i, 4)
        EQ(try_receive(e, i, 0, 8), i % 2 ? ENOMEM : 0);
    EQ(try_post(e, IBV_WR_SEND), EAGAIN);
    EQ(ibv_poll_cq(e->send_cq, 1, &wc), -EIO);
    EQ(ibv_poll_cq(e->send_cq, 1, &wc), 0);
    FAILS_WITH(rdma_listen(cm_id(RDMA_PS_TCP), 1), EACCES);
}

CASE(a_send_gets_the_chosen_status, EXACT)
{
    inject(client, "status=REM_ACCESS_ERR,nth=2");
    struct end *e = pair();
    if (client) {
        REPEAT(i, 3)
            post(e, IBV_WR_RDMA_WRITE, .id = i, .length = 8);
        sent(e, 0);
        send_ends(e, 1, IBV_WC_REM_ACCESS_ERR);
        send_ends(e, 2, IBV_WC_WR_FLUSH_ERR);
        EQ(state_of(e), IBV_QPS_ERR);
    }
}

CASE(a_datagram_gets_the_chosen_status, UD | SOLO | EXACT)
{
    inject(true, "status=GENERAL_ERR");
    struct end *e = pair(DATAGRAMS);
    post(e, IBV_WR_SEND, .id = 1, .length = 8);
    send_ends(e, 1, IBV_WC_GENERAL_ERR);
    EQ(state_of(e), IBV_QPS_SQE);
}

CASE(a_receive_gets_the_chosen_status, EXACT)
{
    inject(server, "status=LOC_PROT_ERR:recv,nth=2");
    struct end *e = pair();
    REPEAT(i, 3)
        post_receive(e, i, 0, 8);
    barrier();
    if (client) {
        perform(e, IBV_WR_SEND, .length = 8);
        post(e, IBV_WR_SEND, .id = 1, .length = 8);
        send_ends(e, 1, has(NAK) ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS);
    } else {
        received(e, 0);
        receive_ends(e, 1, IBV_WC_LOC_PROT_ERR);
        receive_ends(e, 2, IBV_WC_WR_FLUSH_ERR);
    }
}

CASE(forced_rnr, RNR | EXACT)
{
    inject(server, "rnr,count=5");
    struct end *e = pair(.rnr_retry = 2), *other = pair(.rnr_retry = 2);
    post_receive(e, 1, 0, 8);
    post_receive(other, 1, 0, 8);
    barrier();
    if (client) {
        post(e, IBV_WR_SEND, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_RNR_RETRY_EXC_ERR);
        perform(other, IBV_WR_SEND, .length = 8);
    } else {
        received(other, 1);
    }
}

CASE(a_qp_dies_at_its_nth_request, EXACT)
{
    inject(client, "fatal=qp,nth=2");
    struct end *e = pair();
    if (client) {
        perform(e, IBV_WR_RDMA_WRITE, .length = 8);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
        async_event(e, IBV_EVENT_QP_FATAL, e->qp);
    }
}

CASE(an_idle_qp_dies_in_its_time, SOLO | EXACT)
{
    struct end *spared = lone_end(), *e = lone_end(.beside = spared);
    raise_to(spared, IBV_QPS_INIT);
    raise_to(e, IBV_QPS_INIT);
    post_receive(e, 1, 0, 8);
    char words[100];
    sprintf(words, "fault add fatal=qp,after=20ms,qp=%#x", e->qp->qp_num);
    command(words);
    receive_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
    async_event(e, IBV_EVENT_QP_FATAL, e->qp);
    EQ(state_of(spared), IBV_QPS_INIT);
}

CASE(a_cq_dies, EXACT)
{
    inject(client, "fatal=cq");
    struct end *e = pair();
    struct ibv_wc wc;
    if (client) {
        post(e, IBV_WR_RDMA_WRITE, .length = 8);
        async_event(e, IBV_EVENT_CQ_ERR, e->send_cq);
        async_event(e, IBV_EVENT_QP_FATAL, e->qp);
        CHECK(ibv_poll_cq(e->send_cq, 1, &wc) < 0);
    }
}

CASE(a_device_dies_and_is_revived, EXACT)
{
    struct end *e = pair();
    post_receive(e, 1, 0, 8);
    barrier();
    if (server) {
        command("fault add fatal=device");
        async_event(e, IBV_EVENT_DEVICE_FATAL, NULL);
        receive_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
        NULL_WITH(ibv_alloc_pd(e->pd->context), EIO);
        command("fault clear fatal");
        OK(ibv_dealloc_pd(MADE(ibv_alloc_pd(e->pd->context))));
    }
}

CASE(a_lying_adapter_loses_a_write_and_a_read_shows_it, EXACT)
{
    struct end *e = pair(HASTY);
    memset(e->buf, client ? 1 : UNTOUCHED, 20 * KIB);
    works(e);
    if (server)
        command("fault add ack-and-die=1h");
    barrier();
    if (client) {
        perform(e, IBV_WR_RDMA_WRITE, .length = 20 * KIB);
        command("fault add delay=1us"); /* so that the wire's patience does not apply */
        post(e, IBV_WR_RDMA_READ, .id = 1, .length = 8);
        send_ends(e, 1, has(IWARP) ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
    } else {
        async_event(e, IBV_EVENT_DEVICE_FATAL, NULL);
        PRISTINE(e->buf, 20 * KIB);
    }
}

/* ---- The connection manager ---- */

static void check_rejected(bool here, const char *fault, bool is_asked, int reason)
{
    inject(here, fault);
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        OK(rdma_connect(make_end(SHAPE(), id)->id, PARAM()));
        CHECK(cm_event(REJECTED).event.status == reason || has(IWARP));
    } else if (is_asked) {
        int outcome =
            rdma_accept(make_end(SHAPE(), cm_event(CONNECT_REQUEST).event.id)->id, PARAM());
        if (has(IB_CM))
            EQ(cm_event(REJECTED).event.status, reason);
        else
            EQ(outcome, here ? -1 : 0);
    }
    barrier();
    if (server && !is_asked)
        no_cm_event();
}

CASE(a_request_is_rejected_on_leaving, EXACT) { check_rejected(client, "cm-reject=REQ:3", 0, 3); }

CASE(a_request_is_rejected_on_arrival, EXACT) { check_rejected(server, "cm-reject=REQ", 0, 28); }

CASE(a_reply_is_rejected_on_leaving, EXACT) { check_rejected(server, "cm-reject=REP", 1, 28); }

CASE(a_reply_is_rejected_on_arrival, EXACT) { check_rejected(client, "cm-reject=REP:10", 1, 10); }

CASE(a_lookup_is_rejected, UD | IB_CM | EXACT)
{
    inject(server, "cm-reject=SIDR_REQ");
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_UDP);
    if (client) {
        OK(rdma_connect(make_end(SHAPE(DATAGRAMS), id)->id, PARAM()));
        EQ(cm_event(UNREACHABLE).event.status, 2);
    }
}

static void check_connecting_takes(const char *faults, double seconds)
{
    inject(true, faults);
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    double start = now();
    struct end *e = cm_join(id, SHAPE(), PARAM());
    CHECK(now() - start >= seconds || server);
    works(e);
}

/* Each message is late both on leaving and on arrival. */
CASE(late_messages, EXACT) { check_connecting_takes("cm-delay=REQ:30ms; cm-delay=REP:30ms", 0.12); }

CASE(lost_frames_are_repeated, IWARP | EXACT) { check_connecting_takes("cm-loss=any,nth=1", 0.4); }

CASE(a_lost_rtu_leaves_the_server_waiting, IB_CM | EXACT)
{
    inject(client, "cm-loss=RTU");
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    struct end *e = make_end(SHAPE(), client ? id : cm_event(CONNECT_REQUEST).event.id);
    OK((client ? rdma_connect : rdma_accept)(e->id, PARAM()));
    if (client)
        cm_event(ESTABLISHED);
    barrier();
    no_cm_event();
    if (server) {
        OK(rdma_notify(e->id, IBV_EVENT_COMM_EST));
        cm_event(ESTABLISHED);
    }
}
