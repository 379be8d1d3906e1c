/* Building, connecting and destroying ends. */
#include "suite.h"

#include <sys/mman.h>

static struct end *newest;
/* For the LIDs that go with the two GIDs. */
static struct card own_card, peer_card;

struct ibv_context *open_device(void)
{
    struct ibv_device **list = MADE(ibv_get_device_list(NULL)), **found = list;
    while (*found && device_name && strcmp(ibv_get_device_name(*found), device_name))
        found++;
    CHECK(*found);
    struct ibv_context *context = MADE(ibv_open_device(*found));
    ibv_free_device_list(list);
    return context;
}

static struct ibv_context *shared_context;
static pid_t context_owner;

struct ibv_context *device(void)
{
    if (context_owner != getpid()) {
        shared_context = open_device();
        context_owner = getpid();
    }
    return shared_context;
}

void release_all(void)
{
    destroy_ends();
    close_cm_channel();
    if (context_owner == getpid())
        OK(ibv_close_device(shared_context));
    context_owner = 0;
}

static union ibv_gid local_gid(void)
{
    union ibv_gid gid = {.raw = {[10] = 0xFF, 0xFF}};
    if (local_address.ss_family == AF_INET)
        memcpy(gid.raw + 12, &((struct sockaddr_in *)&local_address)->sin_addr, 4);
    else
        memcpy(gid.raw, &((struct sockaddr_in6 *)&local_address)->sin6_addr, 16);
    return gid;
}

static bool is_local_gid(int index)
{
    union ibv_gid wanted = local_gid();
    struct ibv_gid_entry entry;
    return !ibv_query_gid_ex(device(), 1, index, &entry, 0) && entry.gid_type != IBV_GID_TYPE_ROCE_V1 &&
           !memcmp(&entry.gid, &wanted, sizeof wanted);
}

int gid_index(void)
{
    static _Thread_local int latest;
    union ibv_gid gid;
    if (has(INFINIBAND))
        return 0;
    if (is_local_gid(latest))
        return latest;
    for (int index = 0; !ibv_query_gid(device(), 1, index, &gid); index++)
        if (is_local_gid(index))
            return latest = index;
    FAIL("the local address is not in the GID table");
}

size_t port_mtu(void)
{
    struct ibv_port_attr port;
    OK(ibv_query_port(device(), 1, &port));
    return 128 << port.active_mtu;
}

void specified_timeouts(void) { OK(setenv("SOFTVERBS_PATIENCE", "0", 1)); }

/* It is never freed. */
static uint8_t *allocate_buffer(struct ibv_pd *pd, size_t size)
{
    void *handle, *(*allocate)() = MADE(dlsym(RTLD_DEFAULT, "ibv_alloc_buf"));
    return memset(MADE(allocate(pd, size, &handle)), UNTOUCHED, size);
}

uint8_t *map_buffer(size_t size)
{
    void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(buffer != MAP_FAILED);
    return memset(buffer, UNTOUCHED, size);
}

static void make_resources(struct end *e, struct ibv_context *context)
{
    const struct shape *shape = &e->shape;
    e->pd = MADE(ibv_alloc_pd(context));
    e->buf = has(ALLOCATED) ? allocate_buffer(e->pd, shape->size) : map_buffer(shape->size);
    e->mr = MADE(ibv_reg_mr(e->pd, e->buf, shape->size, FULL_ACCESS));
    if (shape->channel)
        e->channel = MADE(ibv_create_comp_channel(context));
    e->send_cq = MADE(ibv_create_cq(context, shape->cq_size, &e->send_cq, e->channel, 0));
    e->recv_cq = MADE(ibv_create_cq(context, shape->cq_size, &e->recv_cq, e->channel, 0));
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = shape->depth, .max_sge = shape->sge}};
    if (shape->srq)
        e->srq = MADE(ibv_create_srq(e->pd, &srq));
}

static void make_qp(struct end *e)
{
    const struct shape *shape = &e->shape;
    struct ibv_qp_init_attr_ex attr = {
        .qp_context = e,
        .send_cq = e->send_cq,
        .recv_cq = e->recv_cq,
        .srq = e->srq,
        .cap = {shape->depth, shape->depth, shape->sge, shape->sge, shape->inline_size},
        .qp_type = shape->type,
        .sq_sig_all = shape->signal_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = e->pd,
    };
    if (shape->wr_api) {
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags =
            IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;
        attr.send_ops_flags |= shape->more_operations;
    }
    if (e->id)
        OK(rdma_create_qp_ex(e->id, &attr));
    e->qp = e->id ? e->id->qp : MADE(ibv_create_qp_ex(e->pd->context, &attr));
    e->cap = attr.cap;
}

struct end *make_end(struct shape shape, struct rdma_cm_id *id)
{
    struct end *e = MADE(calloc(1, sizeof *e));
    if (shape.beside)
        *e = *shape.beside;
    e->shape = shape;
    e->id = id;
    e->ah = NULL;
    if (!shape.beside)
        make_resources(e, id ? id->verbs : device());
    make_qp(e);
    e->peer = card_of(e);
    e->older = newest;
    return newest = e;
}

struct card card_of(const struct end *e)
{
    struct card card = {local_gid(), e->qp->qp_num, e->shape.psn, e->mr->rkey, 0, (uintptr_t)e->buf};
    if (has(INFINIBAND)) {
        struct ibv_port_attr port;
        /* A case may have made these calls fail. */
        if (!own_card.lid && !ibv_query_port(e->pd->context, 1, &port) &&
            !ibv_query_gid(e->pd->context, 1, 0, &own_card.gid))
            own_card.lid = port.lid;
        card.gid = own_card.gid;
        card.lid = own_card.lid;
    }
    return card;
}

void swap_cards(struct end *e)
{
    struct card ours = card_of(e);
    TELL(ours);
    HEAR(e->peer);
    peer_card = e->peer;
}

void advertise(struct end *e, const struct ibv_mr *mr)
{
    if (server) {
        TELL(mr->rkey);
        TELL(mr->addr);
    } else {
        HEAR(e->peer.rkey);
        HEAR(e->peer.address);
    }
}

/* A GID of all zeros names no GID at all. */
struct ibv_ah_attr path_to(union ibv_gid gid)
{
    bool is_group = gid.raw[0] == 0xFF, is_ours = !memcmp(&gid, &own_card.gid, sizeof gid);
    return (struct ibv_ah_attr){
        .dlid = is_group ? GROUP_LID : (is_ours ? own_card : peer_card).lid,
        .is_global = has(INFINIBAND) ? is_group : gid.global.interface_id != 0,
        .grh = {.dgid = gid, .sgid_index = gid_index(), .hop_limit = 64},
        .port_num = 1,
    };
}

int step_to(const struct end *e, enum ibv_qp_state state, struct ibv_qp_attr *attr)
{
    const struct shape *shape = &e->shape;
    bool reliable = shape->type == IBV_QPT_RC, datagram = shape->type == IBV_QPT_UD;
    *attr = (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = 1,
        .pkey_index = shape->pkey_index,
        .qkey = shape->qkey,
        .qp_access_flags = shape->access,
        .ah_attr = path_to(e->peer.gid),
        .path_mtu = shape->mtu,
        .dest_qp_num = e->peer.qpn,
        .rq_psn = e->peer.psn,
        .sq_psn = shape->psn,
        .max_dest_rd_atomic = shape->reads_in,
        .max_rd_atomic = shape->reads_out,
        .min_rnr_timer = shape->rnr_timer,
        .timeout = shape->timeout,
        .retry_cnt = shape->retry,
        .rnr_retry = shape->rnr_retry,
    };
    attr->ah_attr.dlid = e->peer.lid;
    attr->ah_attr.sl = shape->sl;
    attr->ah_attr.src_path_bits = shape->path_bits;
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR && !datagram)
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (state == IBV_QPS_RTR && reliable)
        mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (state == IBV_QPS_RTS)
        mask |= IBV_QP_SQ_PSN;
    if (state == IBV_QPS_RTS && reliable)
        mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return mask;
}

void raise_to(struct end *e, enum ibv_qp_state state)
{
    for (enum ibv_qp_state next = state_of(e) + 1; next <= state; next++) {
        struct ibv_qp_attr attr;
        int mask = step_to(e, next, &attr);
        OK(ibv_modify_qp(e->qp, &attr, mask));
        if (next == IBV_QPS_RTS && e->shape.type == IBV_QPT_UD && !e->ah)
            e->ah = MADE(ibv_create_ah(e->pd, &attr.ah_attr));
    }
}

int move_to(struct end *e, enum ibv_qp_state state)
{
    return ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

struct ibv_qp_attr query(const struct end *e)
{
    struct ibv_qp_attr attr = {0};
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(e->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
    return attr;
}

struct end *make_pair(struct shape shape)
{
    if (!has(MANUAL))
        return cm_join(cm_prepare(RDMA_PS_TCP), shape, PARAM());
    struct end *e = make_end(shape, NULL);
    swap_cards(e);
    raise_to(e, IBV_QPS_RTS);
    barrier();
    return e;
}

void destroy_qp(struct end *e)
{
    if (e->id)
        rdma_destroy_qp(e->id);
    else
        OK(ibv_destroy_qp(e->qp));
    e->qp = NULL;
}

/* A case that destroys an object itself sets its pointer to NULL. */
#define DESTROY(function, object) ((object) ? OK(function(object)) : (void)0)

void destroy_ends(void)
{
    for (struct end *e; (e = newest); free(e)) {
        newest = e->older;
        if (e->qp)
            destroy_qp(e);
        DESTROY(rdma_destroy_id, e->id);
        DESTROY(ibv_destroy_ah, e->ah);
        if (e->shape.beside)
            continue;
        DESTROY(ibv_destroy_srq, e->srq);
        DESTROY(ibv_destroy_cq, e->send_cq);
        DESTROY(ibv_destroy_cq, e->recv_cq);
        DESTROY(ibv_destroy_comp_channel, e->channel);
        DESTROY(ibv_dereg_mr, e->mr);
        DESTROY(ibv_dealloc_pd, e->pd);
        if (!has(ALLOCATED))
            OK(munmap(e->buf, e->shape.size));
    }
}
