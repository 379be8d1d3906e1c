#include "gallery.h"

#include <stdio.h>
#include <time.h>

bool wrong;
struct ibv_context *context;
struct ibv_pd *pd;
struct end a, b;
struct rdma_event_channel *events;

static struct ibv_mr *regions[8];
static struct rdma_cm_id *ids[8];
static int region_count, id_count;

void must(bool holds, const char *condition, const char *file, int line)
{
    if (!holds) {
        fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
        exit(1);
    }
}

char *pages(void)
{
    char *start = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(start != MAP_FAILED);
    return start;
}

struct ibv_mr *region(void *start, size_t length, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, start, length, access);
    MUST(mr);
    return regions[region_count++] = mr;
}

void start(int argc, char **argv)
{
    MUST(argc == 2 && (!strcmp(argv[1], "wrong") || !strcmp(argv[1], "right")));
    wrong = !strcmp(argv[1], "wrong");
    struct ibv_context **devices = rdma_get_devices(NULL);
    MUST(devices && (context = devices[0]) && (pd = ibv_alloc_pd(context)));
    rdma_free_devices(devices);
    MUST(events = rdma_create_event_channel());
    a.cq_size = 64;
    a.init = (struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {16, 16, 1, 1, 0}};
    a.attr = (struct ibv_qp_attr){
        .qp_access_flags = REMOTE,
        .qkey = QKEY,
        .port_num = 1,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64},
        .path_mtu = IBV_MTU_1024,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 12,
        /* The corrected twin runs under --strict, where a busy machine would spend short ones. */
        .timeout = wrong ? 14 : 19,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    MUST(!ibv_query_gid(context, 1, 0, &a.attr.ah_attr.grh.dgid));
    b = a;
}

static void create_end(struct end *e)
{
    MUST(e->cq || (e->cq = ibv_create_cq(context, e->cq_size, NULL, NULL, 0)));
    e->init.send_cq = e->init.recv_cq = e->cq;
    MUST(e->qp = ibv_create_qp(pd, &e->init));
    e->buffer = pages();
    e->mr = region(e->buffer, SIZE, ALL);
}

void create_pair(struct end *one, struct end *other)
{
    create_end(one);
    create_end(other);
    one->attr.dest_qp_num = other->qp->qp_num;
    other->attr.dest_qp_num = one->qp->qp_num;
}

void create(void) { create_pair(&a, &b); }

void destroy_queues(struct end *e)
{
    MUST(!e->qp || !ibv_destroy_qp(e->qp));
    MUST(!e->cq || !ibv_destroy_cq(e->cq));
}

void move(struct end *e, enum ibv_qp_state state)
{
    bool ud = e->init.qp_type == IBV_QPT_UD;
    int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    int masks[IBV_QPS_UNKNOWN] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
        [IBV_QPS_RTR] = ud ? 0 : RTR_MASK,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | (ud ? 0 : retries),
    };
    e->attr.qp_state = state;
    MUST(!ibv_modify_qp(e->qp, &e->attr, IBV_QP_STATE | masks[state]));
}

void raise_to(struct end *e, enum ibv_qp_state state)
{
    while (e->qp->state < state)
        move(e, e->qp->state + 1);
}

void join(void)
{
    if (context->device->transport_type == IBV_TRANSPORT_IWARP) {
        MUST(establish(route_to(listener(), 0)));
    } else {
        raise_to(&a, IBV_QPS_RTS);
        raise_to(&b, IBV_QPS_RTS);
    }
}

void connected(int argc, char **argv)
{
    start(argc, argv);
    create();
    join();
}

int finish(void)
{
    destroy_queues(&a);
    destroy_queues(&b);
    while (id_count)
        MUST(!rdma_destroy_id(ids[--id_count]));
    while (region_count)
        MUST(!ibv_dereg_mr(regions[--region_count]));
    rdma_destroy_event_channel(events);
    MUST(!ibv_dealloc_pd(pd));
    return 0;
}

int post_work(struct end *e, struct work work)
{
    struct end *peer = e == &a ? &b : &a;
    struct ibv_mr *local = work.local ?: e->mr, *remote = work.remote ?: peer->mr;
    struct ibv_sge sge = {(uintptr_t)local->addr, work.length, local->lkey};
    struct ibv_send_wr *bad, wr = {
        .wr_id = 1, .sg_list = &sge, .num_sge = 1, .opcode = work.opcode, .send_flags = work.flags};
    uintptr_t address = (uintptr_t)remote->addr + work.offset;
    if (work.ah) {
        wr.wr.ud.ah = work.ah;
        wr.wr.ud.remote_qpn = e->attr.dest_qp_num;
        wr.wr.ud.remote_qkey = work.qkey;
    } else if (work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.remote_addr = address;
        wr.wr.atomic.rkey = remote->rkey;
    } else {
        wr.wr.rdma.remote_addr = address;
        wr.wr.rdma.rkey = remote->rkey;
    }
    return ibv_post_send(e->qp, &wr, &bad);
}

int receive(struct end *e, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)e->buffer, length, e->mr->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = 2, .sg_list = &sge, .num_sge = 1};
    return ibv_post_recv(e->qp, &wr, &bad);
}

struct ibv_wc next_completion(struct end *e)
{
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(e->cq, 1, &wc)))
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return count == 1 ? wc : (struct ibv_wc){.status = IBV_WC_GENERAL_ERR};
}

bool completes(struct end *e) { return next_completion(e).status == IBV_WC_SUCCESS; }

void await_byte(const char *byte, char value)
{
    while (__atomic_load_n(byte, __ATOMIC_ACQUIRE) != value)
        nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
}

struct rdma_cm_id *new_id(void)
{
    MUST(!rdma_create_id(events, &ids[id_count], NULL, RDMA_PS_TCP));
    return ids[id_count++];
}

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
}

struct rdma_cm_id *bound_id(void)
{
    struct rdma_cm_id *id = new_id();
    struct sockaddr_in address = loopback(0);
    MUST(!rdma_bind_addr(id, (struct sockaddr *)&address));
    return id;
}

struct rdma_cm_id *listener(void)
{
    struct rdma_cm_id *id = bound_id();
    MUST(!rdma_listen(id, 1));
    return id;
}

struct rdma_cm_id *route_to(struct rdma_cm_id *server, int offset)
{
    struct rdma_cm_id *id = new_id();
    struct sockaddr_in address = loopback(ntohs(rdma_get_src_port(server)) + offset);
    MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000));
    MUST(next_event() == RDMA_CM_EVENT_ADDR_RESOLVED);
    MUST(!rdma_resolve_route(id, 1000) && next_event() == RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

enum rdma_cm_event_type next_event(void)
{
    struct rdma_cm_event *event;
    MUST(!rdma_get_cm_event(events, &event));
    enum rdma_cm_event_type type = event->event;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST)
        ids[id_count++] = event->id;
    MUST(!rdma_ack_cm_event(event));
    return type;
}

/* Hands the end's QP to `id`, as rdma_create_qp would. */
static struct rdma_conn_param adopt(struct rdma_cm_id *id, struct end *e)
{
    id->qp = e->qp;
    raise_to(e, IBV_QPS_INIT);
    return (struct rdma_conn_param){.responder_resources = e->attr.max_dest_rd_atomic,
                                    .initiator_depth = e->attr.max_rd_atomic,
                                    .retry_count = 7,
                                    .rnr_retry_count = 7};
}

void request(struct rdma_cm_id *client)
{
    struct rdma_conn_param param = adopt(client, &a);
    MUST(!rdma_connect(client, &param));
}

bool establish(struct rdma_cm_id *client)
{
    request(client);
    return accept_request();
}

bool accept_request(void)
{
    if (next_event() != RDMA_CM_EVENT_CONNECT_REQUEST)
        return false;
    struct rdma_cm_id *accepted = ids[id_count - 1];
    struct rdma_conn_param param = adopt(accepted, &b);
    MUST(!rdma_accept(accepted, &param));
    return next_event() == RDMA_CM_EVENT_ESTABLISHED && next_event() == RDMA_CM_EVENT_ESTABLISHED;
}
