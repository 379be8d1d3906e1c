/* RC queue pairs on the first device, connected by hand. */

#include "scale.h"

#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

struct ibv_context *context;
struct ibv_pd *pd;
static union ibv_gid gid;
static struct ibv_port_attr port;

void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
    CHECK(pd = ibv_alloc_pd(context));
    CHECK(!ibv_query_gid(context, 1, 0, &gid) && !ibv_query_port(context, 1, &port));
    ibv_free_device_list(devices);
}

struct ibv_mr *register_memory(void *start, size_t length)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, start, length, ACCESS);
    CHECK(mr);
    return mr;
}

struct ibv_mr *make_region(size_t length, int byte)
{
    void *start;
    CHECK(!posix_memalign(&start, 4096, length));
    return register_memory(memset(start, byte, length), length);
}

struct ibv_cq *make_cq(int entries, bool sleeps)
{
    struct ibv_comp_channel *channel = sleeps ? ibv_create_comp_channel(context) : NULL;
    struct ibv_cq *cq = ibv_create_cq(context, entries, NULL, channel, 0);
    CHECK(cq && (channel || !sleeps));
    return cq;
}

struct ibv_qp *make_qp(struct ibv_cq *cq, int depth)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = depth, .max_recv_wr = depth, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = true,
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    CHECK(qp);
    return qp;
}

struct card card_of(struct ibv_qp *qp, struct ibv_mr *mr)
{
    return (struct card){qp->qp_num, mr->rkey, (uintptr_t)mr->addr};
}

void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .qp_access_flags = ACCESS,
        .path_mtu = port.active_mtu,
        .dest_qp_num = peer,
        .ah_attr = {.is_global = true, .grh = {.dgid = gid, .hop_limit = 1}, .port_num = 1},
        .min_rnr_timer = 12,
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    const int steps[][2] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                          IBV_QP_MAX_QP_RD_ATOMIC},
    };
    for (int i = 0; i < 3; i++) {
        attr.qp_state = steps[i][0];
        CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[i][1]));
    }
}

void post_receive(struct ibv_qp *qp, struct ibv_mr *mr, size_t offset, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)mr->addr + offset, length, mr->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    CHECK(!ibv_post_recv(qp, &wr, &bad));
}

void post(struct ibv_qp *qp, struct ibv_mr *mr, uint32_t length, const struct card *target)
{
    struct ibv_sge sge = {(uintptr_t)mr->addr, length, mr->lkey};
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    if (target) {
        wr.opcode = IBV_WR_RDMA_WRITE;
        wr.wr.rdma.remote_addr = target->address;
        wr.wr.rdma.rkey = target->rkey;
    }
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

void complete(struct ibv_cq *cq, int count)
{
    bool armed = false;
    while (count) {
        struct ibv_wc wc;
        void *unused;
        int found = ibv_poll_cq(cq, 1, &wc);
        CHECK(found == 0 || (found == 1 && wc.status == IBV_WC_SUCCESS));
        count -= found;
        if (found || !cq->channel)
            continue;
        if (armed) {
            CHECK(!ibv_get_cq_event(cq->channel, &cq, &unused));
            ibv_ack_cq_events(cq, 1);
        } else {
            CHECK(!ibv_req_notify_cq(cq, 0));
        }
        armed = !armed;
    }
}

bool all_bytes_are(const void *start, size_t length, int byte)
{
    const unsigned char *bytes = start;
    return bytes[0] == (unsigned char)byte && !memcmp(bytes, bytes + 1, length - 1);
}
