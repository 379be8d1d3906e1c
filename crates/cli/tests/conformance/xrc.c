/* XRC: the client has a send QP, and the server a receive QP for several SRQs. */
#include "suite.h"

#include <fcntl.h>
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

/* Only the server uses the end that it returns. */
static struct end *make_target(struct ibv_xrcd *domain, struct target *target)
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
    server ? TELL(*target) : HEAR(*target);
    return e;
}

static struct end *xrc_pair(struct ibv_xrcd *domain)
{
    /* The shape stays RC's, whose attributes both halves accept. */
    struct end *e = lone_end();
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = client ? e->send_cq : NULL,
        .cap = {.max_send_wr = 8, .max_send_sge = 1},
        .qp_type = client ? IBV_QPT_XRC_SEND : IBV_QPT_XRC_RECV,
        .comp_mask = client ? IBV_QP_INIT_ATTR_PD : IBV_QP_INIT_ATTR_XRCD,
        .pd = e->pd,
        .xrcd = domain,
    };
    destroy_qp(e);
    e->qp = MADE(ibv_create_qp_ex(device(), &attr));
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
