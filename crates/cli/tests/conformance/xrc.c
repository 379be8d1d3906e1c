/* XRC: the client has a send QP, and the server a receive QP for several SRQs. */
#include "suite.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

#define LENGTH 5000

/* An SRQ with a PD, a buffer and a CQ of its own, as the client knows it. */
struct target {
    uint32_t number, rkey;
    uint64_t address;
};

static struct ibv_xrcd *open_domain(int fd, int flags)
{
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    return ibv_open_xrcd(device(), &attr);
}

static struct end *make_srq(struct ibv_xrcd *domain, struct target *target)
{
    struct end *e = lone_end();
    struct ibv_srq_init_attr_ex attr = {
        .attr = {.max_wr = 4, .max_sge = 1},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = e->pd,
        .xrcd = domain,
        .cq = e->recv_cq,
    };
    e->srq = MADE(ibv_create_srq_ex(device(), &attr));
    *target = (struct target){0, e->mr->rkey, (uintptr_t)e->buf};
    OK(ibv_get_srq_num(e->srq, &target->number));
    return e;
}

/* Only the server uses the end that it returns. */
static struct end *make_target(struct ibv_xrcd *domain, struct target *target)
{
    struct end *e = make_srq(domain, target);
    server ? TELL(*target) : HEAR(*target);
    return e;
}

static struct end *xrc_end(struct ibv_xrcd *domain, bool sends)
{
    /* The shape stays RC's, whose attributes both halves accept. */
    struct end *e = lone_end();
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = sends ? e->send_cq : NULL,
        .cap = {.max_send_wr = 8, .max_send_sge = 1},
        .qp_type = sends ? IBV_QPT_XRC_SEND : IBV_QPT_XRC_RECV,
        .comp_mask = sends ? IBV_QP_INIT_ATTR_PD : IBV_QP_INIT_ATTR_XRCD,
        .pd = e->pd,
        .xrcd = domain,
    };
    destroy_qp(e);
    e->qp = MADE(ibv_create_qp_ex(device(), &attr));
    return e;
}

static struct end *xrc_pair(struct ibv_xrcd *domain)
{
    struct end *e = xrc_end(domain, client);
    swap_cards(e);
    raise_to(e, IBV_QPS_RTS);
    EQ(try_receive(e, 0, 0, 8), EINVAL);
    barrier();
    return e;
}

static void post_to(struct end *e, struct target target, struct work work)
{
    struct ibv_sge sge;
    e->peer.rkey = target.rkey;
    e->peer.address = target.address;
    struct ibv_send_wr wr = request(e, work, &sge), *bad;
    wr.qp_type.xrc.remote_srqn = target.number;
    OK(ibv_post_send(e->qp, &wr, &bad));
}

CASE(one_connection_serves_every_srq_of_its_domain, EXACT | MANUAL)
{
    struct ibv_xrcd *domain = MADE(open_domain(-1, O_CREAT));
    struct target targets[2];
    struct end *e = xrc_pair(domain), *owners[2];
    REPEAT(i, 2)
        owners[i] = make_target(domain, &targets[i]);
    if (client) {
        REPEAT(i, 2) {
            fill(e->buf + i * LENGTH, LENGTH, i);
            post_to(e, targets[i], (struct work){IBV_WR_SEND, 1, i * LENGTH, 0, LENGTH});
            post_to(e, targets[i], (struct work){IBV_WR_RDMA_READ, 1, (2 + i) * LENGTH, 0, LENGTH});
        }
        REPEAT(i, 4)
            sent(e, 1);
        REPEAT(i, 2)
            FILLED(e->buf + (2 + i) * LENGTH, LENGTH, i);
    } else {
        /* The second Send waits for its receive, whatever the first SRQ still holds. */
        post_receive(owners[0], 9, 0, LENGTH);
        REPEAT(i, 2) {
            stays_empty(owners[1]->recv_cq);
            post_receive(owners[i], 9, 0, LENGTH);
            struct ibv_wc wc = received(owners[i], 9);
            EQ(wc.byte_len, LENGTH);
            EQ(wc.qp_num, e->qp->qp_num);
            FILLED(owners[i]->buf, LENGTH, i);
        }
    }
    barrier();
    EQ(ibv_close_xrcd(domain), EBUSY);
}

CASE(a_request_stays_within_its_domain_and_its_srqs_pd, EXACT | MANUAL)
{
    REPEAT(same_domain, 2) {
        struct ibv_xrcd *domain = MADE(open_domain(-1, O_CREAT));
        struct target near, far;
        struct end *e = xrc_pair(domain);
        make_target(domain, &near);
        struct end *owner = make_target(same_domain ? domain : MADE(open_domain(-1, O_CREAT)), &far);
        if (client) {
            far.number = same_domain ? near.number : far.number;
            fill(e->buf, 8, 1);
            post_to(e, far, (struct work){IBV_WR_RDMA_WRITE, .id = 1, .length = 8});
            send_ends(e, 1, same_domain ? IBV_WC_REM_ACCESS_ERR : IBV_WC_REM_INV_REQ_ERR);
        }
        barrier();
        PRISTINE(owner->buf, 8);
    }
}

CASE(a_file_names_one_domain_while_it_is_open, EXACT | MANUAL | SOLO)
{
    int fd = memfd_create("domain", 0);
    CHECK(!open_domain(fd, 0));
    struct ibv_xrcd *first = MADE(open_domain(fd, O_CREAT | O_EXCL));
    CHECK(!open_domain(fd, O_CREAT | O_EXCL));
    struct ibv_xrcd *second = MADE(open_domain(fd, 0));
    OK(ibv_close_xrcd(first));
    OK(ibv_close_xrcd(second));
    CHECK(!open_domain(fd, 0));
}

CASE(an_opened_qp_outlives_its_first_handle, EXACT | MANUAL)
{
    struct ibv_xrcd *domain = MADE(open_domain(-1, O_CREAT));
    struct target target;
    struct end *e = xrc_pair(domain), *owner = make_target(domain, &target);
    if (server) {
        struct ibv_qp_open_attr attr = {
            IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, e->qp->qp_num,
            MADE(open_domain(-1, O_CREAT)), NULL, IBV_QPT_XRC_RECV};
        CHECK(!ibv_open_qp(device(), &attr));
        attr.xrcd = domain;
        struct ibv_qp *second = MADE(ibv_open_qp(device(), &attr));
        OK(ibv_destroy_qp(e->qp));
        e->qp = second;
    }
    barrier();
    if (client) {
        memset(e->buf, 7, 8);
        post_to(e, target, (struct work){IBV_WR_RDMA_WRITE, .id = 1, .length = 8});
        send_ends(e, 1, IBV_WC_SUCCESS);
    }
    barrier();
    if (server)
        EQ(owner->buf[7], 7);
}

static void take_one_message(void *unused)
{
    struct ibv_xrcd *domain = MADE(open_domain(-1, O_CREAT));
    struct target target;
    struct end *e = xrc_pair(domain), *owner = make_target(domain, &target);
    if (server) {
        post_receive(owner, 1, 0, 8);
        barrier();
        received(owner, 1);
        _exit(0);
    }
    barrier();
    post_to(e, target, (struct work){IBV_WR_SEND, .id = 1, .length = 8});
    sent(e, 1);
}

CASE(a_message_is_acknowledged_though_its_receiver_ends_first, EXACT | MANUAL)
{
    inject(server, "delay=1h");
    server ? in_child(take_one_message, NULL) : take_one_message(NULL);
}

/* ---- A domain of both processes, which must be on one host and of one user ---- */

#define SHARED (EXACT | MANUAL | SOLO)

static int common_file(void)
{
    char path[64];
    if (server)
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), memfd_create("domain", 0));
    server ? TELL(path) : HEAR(path);
    int fd = open(path, O_RDONLY);
    CHECK(fd >= 0);
    barrier();
    return fd;
}

/* Each process has an SRQ, and a connection to itself by which it reaches the other's. */
struct member {
    struct ibv_xrcd *domain;
    struct end *sender, *receiver, *srq;
    struct target other;
};

static struct member join_domain(void)
{
    struct member m = {MADE(open_domain(common_file(), O_CREAT))};
    struct target own;
    m.sender = xrc_end(m.domain, true);
    m.receiver = xrc_end(m.domain, false);
    m.sender->shape.rnr_retry = 0;
    m.sender->peer = card_of(m.receiver);
    m.receiver->peer = card_of(m.sender);
    raise_to(m.receiver, IBV_QPS_RTS);
    raise_to(m.sender, IBV_QPS_RTS);
    m.srq = make_srq(m.domain, &own);
    TELL(own);
    HEAR(m.other);
    return m;
}

CASE(shared_domain_exists_while_any_process_has_it, SHARED)
{
    int fd = common_file();
    device();
    struct holdings before = holdings();
    struct ibv_xrcd *domain = server ? MADE(open_domain(fd, O_CREAT | O_EXCL)) : NULL;
    barrier();
    if (client) {
        NULL_WITH(open_domain(fd, O_CREAT | O_EXCL), EINVAL);
        domain = MADE(open_domain(fd, 0));
    }
    barrier();
    if (server) {
        OK(ibv_close_xrcd(domain));
        domain = MADE(open_domain(fd, 0));
    }
    barrier();
    OK(ibv_close_xrcd(domain));
    barrier();
    EQ(holdings().threads, before.threads);
    NULL_WITH(open_domain(fd, 0), EAGAIN);
}

/* One request of each kind. They are posted together, and so wait together for a stopped owner. */
static void post_each_kind(struct member *m, unsigned seed)
{
    fill(m->sender->buf, LENGTH, seed);
    post_to(m->sender, m->other, (struct work){IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 2 * LENGTH, 2 * LENGTH, 8, .compare_add = 1});
    post_to(m->sender, m->other, (struct work){IBV_WR_RDMA_WRITE, 2, 0, LENGTH, LENGTH});
    post_to(m->sender, m->other, (struct work){IBV_WR_RDMA_READ, 3, LENGTH, LENGTH, LENGTH});
    post_to(m->sender, m->other, (struct work){IBV_WR_SEND_WITH_IMM, 4, 0, 0, LENGTH, .imm = seed});
}

static void check_sent(struct member *m, unsigned seed)
{
    REPEAT(i, 4)
        sent(m->sender, 1 + i);
    FILLED(m->sender->buf + LENGTH, LENGTH, seed);
    EQ(*(uint64_t *)(m->sender->buf + 2 * LENGTH), UINT64_MAX + seed);
}

static void check_served(struct member *m, unsigned seed)
{
    struct ibv_wc wc = received(m->srq, 9);
    CHECK(wc.byte_len == LENGTH && wc.wc_flags & IBV_WC_WITH_IMM);
    FILLED(m->srq->buf, LENGTH, seed);
    FILLED(m->srq->buf + LENGTH, LENGTH, seed);
    EQ(*(uint64_t *)(m->srq->buf + 2 * LENGTH), seed);
}

CASE(shared_domain_lets_processes_serve_each_others_srqs, SHARED)
{
    struct member m = join_domain();
    REPEAT(round, 20) {
        post_receive(m.srq, 9, 0, LENGTH);
        barrier();
        post_each_kind(&m, round);
        check_sent(&m, round);
        check_served(&m, round);
    }
    barrier();
    m.other.rkey ^= 1;
    post_to(m.sender, m.other, (struct work){IBV_WR_RDMA_WRITE, .id = 1, .length = 8});
    send_ends(m.sender, 1, IBV_WC_REM_ACCESS_ERR);
    barrier();
}

CASE(shared_domain_waits_for_a_stopped_process_and_holds_up_no_other, SHARED)
{
    struct member m = join_domain();
    if (client) {
        post_receive(m.srq, 9, 0, LENGTH);
        freeze();
        check_served(&m, 0);
    } else {
        struct end *other = lone_end();
        other->peer = card_of(other);
        raise_to(other, IBV_QPS_RTS);
        barrier();
        post_each_kind(&m, 0);
        REPEAT(i, 3) {
            stays_empty(m.sender->send_cq);
            perform(other, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8);
        }
        barrier();
        check_sent(&m, 0);
    }
    barrier();
}

CASE(shared_domain_loses_the_srqs_of_a_killed_process, SHARED)
{
    if (client)
        become_mortal();
    struct member m = join_domain();
    if (server) {
        post_to(m.sender, m.other, (struct work){IBV_WR_RDMA_WRITE, .id = 1, .length = 8});
        sent(m.sender, 1);
    }
    barrier();
    if (client)
        raise(SIGKILL);
    barrier();
    post_to(m.sender, m.other, (struct work){IBV_WR_RDMA_WRITE, .id = 1, .length = 8});
    send_ends(m.sender, 1, IBV_WC_REM_INV_REQ_ERR);
}

CASE(shared_domain_lets_another_process_open_a_qp, SHARED)
{
    struct member m = join_domain();
    struct ibv_qp_open_attr attr = {
        IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, m.receiver->qp->qp_num,
        m.domain, NULL, IBV_QPT_XRC_RECV};
    server ? TELL(attr.qp_num) : HEAR(attr.qp_num);
    struct end opened = *m.receiver;
    if (client)
        opened.qp = MADE(ibv_open_qp(device(), &attr));
    barrier();
    if (server) {
        destroy_qp(m.receiver);
        post_to(m.sender, m.other, (struct work){IBV_WR_RDMA_WRITE, .id = 1, .length = 8});
        sent(m.sender, 1);
    }
    barrier();
    if (client) {
        EQ(state_of(&opened), IBV_QPS_RTS);
        EQ(move_to(&opened, IBV_QPS_INIT), EINVAL);
        OK(move_to(&opened, IBV_QPS_ERR));
        async_event(&opened, IBV_EVENT_QP_LAST_WQE_REACHED, opened.qp);
        OK(ibv_destroy_qp(opened.qp));
    }
    barrier();
    struct ibv_qp *again;
    if (server)
        UNTIL(!(again = ibv_open_qp(device(), &attr)) || ibv_destroy_qp(again));
    barrier();
}
