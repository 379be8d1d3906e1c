/* Goes to each limit that the first device reports, and one step beyond. The test configures them,
 * and gives the two that verbs does not report as arguments: max_inline_data and memlock. */

#include <infiniband/verbs.h>

#include "check.h"

#define REFUSED(call, error) CHECK(!(call) && errno == (error))

/* Exactly `most` objects can be made, and another once one is gone. */
#define COUNT(most, make, destroy)                                                                 \
    do {                                                                                           \
        void *made[64];                                                                            \
        for (int i = 0; i < (most); i++)                                                           \
            CHECK(made[i] = (make));                                                               \
        REFUSED(make, ENOMEM);                                                                     \
        CHECK(!destroy(made[0]) && (made[0] = (make)));                                            \
        for (int i = 0; i < (most); i++)                                                           \
            CHECK(!destroy(made[i]));                                                              \
    } while (0)

static struct ibv_context *context;
static struct ibv_device_attr device;
static struct ibv_port_attr port;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static char memory[1 << 20] __attribute__((aligned(4096)));

static struct ibv_qp *make_qp(struct ibv_qp_cap *cap)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = *cap, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    *cap = init.cap;
    return qp;
}

#define QP(...) make_qp(&(struct ibv_qp_cap){__VA_ARGS__})

static void counts(void)
{
    struct ibv_ah_attr address = {.port_num = 1, .dlid = 1};
    COUNT(device.max_pd, ibv_alloc_pd(context), ibv_dealloc_pd);
    COUNT(device.max_cq, ibv_create_cq(context, 1, NULL, NULL, 0), ibv_destroy_cq);
    REFUSED(ibv_create_cq(context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
    CHECK(pd = ibv_alloc_pd(context));
    CHECK((cq = ibv_create_cq(context, device.max_cqe, NULL, NULL, 0)) &&
          cq->cqe == device.max_cqe);
    COUNT(device.max_qp, QP(1), ibv_destroy_qp);
    COUNT(device.max_mr, ibv_reg_mr(pd, memory, 1, 0), ibv_dereg_mr);
    COUNT(device.max_ah, ibv_create_ah(pd, &address), ibv_destroy_ah);
    CHECK(!device.max_srq && !device.max_mw);
    CHECK(!(device.device_cap_flags & (IBV_DEVICE_XRC | IBV_DEVICE_MEM_WINDOW)));
    REFUSED(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1}}), EOPNOTSUPP);
    REFUSED(ibv_alloc_mw(pd, IBV_MW_TYPE_1), EOPNOTSUPP);
}

static void locked_memory(size_t memlock)
{
    REFUSED(ibv_reg_mr(pd, memory, device.max_mr_size + 1, 0), EINVAL);
    /* It would touch one page more. */
    REFUSED(ibv_reg_mr(pd, memory + 1, memlock, 0), ENOMEM);
    struct ibv_mr *all = ibv_reg_mr(pd, memory, memlock, 0);
    CHECK(all);
    REFUSED(ibv_reg_mr(pd, memory, 1, 0), ENOMEM);
    struct ibv_mr *unpinned = ibv_reg_mr(pd, memory, memlock, IBV_ACCESS_ON_DEMAND);
    CHECK(unpinned && !ibv_dereg_mr(unpinned));
    CHECK(ibv_rereg_mr(all, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, memlock + 1, 0));
    CHECK(!ibv_rereg_mr(all, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, 1, 0));
    struct ibv_mr *rest = ibv_reg_mr(pd, memory, memlock - 4096, 0);
    CHECK(rest && !ibv_dereg_mr(rest) && !ibv_dereg_mr(all));
}

static struct ibv_qp *sizes(uint32_t inline_data)
{
    uint32_t depth = device.max_qp_wr, sges = device.max_sge;
    REFUSED(QP(.max_send_wr = depth + 1), EINVAL);
    REFUSED(QP(.max_recv_wr = depth + 1), EINVAL);
    REFUSED(QP(.max_send_sge = sges + 1), EINVAL);
    REFUSED(QP(.max_recv_sge = sges + 1), EINVAL);
    REFUSED(QP(.max_inline_data = inline_data + 1), EINVAL);
    struct ibv_qp_cap cap = {depth, depth, sges, sges, 0};
    struct ibv_qp *qp = make_qp(&cap);
    CHECK(qp && cap.max_send_wr == depth && cap.max_recv_wr == depth);
    CHECK(cap.max_inline_data == inline_data);
    return qp;
}

#define BEYOND(field, mask)                                                                        \
    do {                                                                                           \
        attr.field++;                                                                              \
        CHECK(ibv_modify_qp(qp, &attr, mask) == EINVAL);                                           \
        attr.field--;                                                                              \
    } while (0)

static void connect_to_itself(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = port.max_mtu,
        .dest_qp_num = qp->qp_num,
        .ah_attr.port_num = 1,
        .max_dest_rd_atomic = device.max_qp_rd_atom,
        .max_rd_atomic = device.max_qp_init_rd_atom,
    };
    int init = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    int rtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int rts = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
              IBV_QP_MAX_QP_RD_ATOMIC;
    CHECK(port.active_mtu == port.max_mtu && !ibv_modify_qp(qp, &attr, init));
    attr.qp_state = IBV_QPS_RTR;
    BEYOND(path_mtu, rtr);
    BEYOND(max_dest_rd_atomic, rtr);
    CHECK(!ibv_modify_qp(qp, &attr, rtr));
    attr.qp_state = IBV_QPS_RTS;
    BEYOND(max_rd_atomic, rts);
    CHECK(!ibv_modify_qp(qp, &attr, rts));
}

static struct ibv_mr *region;

static int post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, int count, uint32_t length)
{
    struct ibv_sge sges[32];
    for (int i = 0; i < count; i++)
        sges[i] = (struct ibv_sge){(uintptr_t)memory, length, region->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = sges, .num_sge = count, .opcode = opcode};
    wr.wr.rdma.remote_addr = (uintptr_t)memory + 8192;
    wr.wr.rdma.rkey = region->rkey;
    return ibv_post_send(qp, &wr, &bad);
}

static void requests(struct ibv_qp *qp)
{
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    CHECK(region = ibv_reg_mr(pd, memory, 16384, access));
    CHECK(device.atomic_cap == IBV_ATOMIC_NONE);
    CHECK(post(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8) == EINVAL);
    CHECK(post(qp, IBV_WR_RDMA_READ, device.max_sge_rd + 1, 8) == EINVAL);
    CHECK(post(qp, IBV_WR_RDMA_WRITE, 1, port.max_msg_sz + 1) == EINVAL);
    CHECK(!post(qp, IBV_WR_RDMA_READ, device.max_sge_rd, 8));
    CHECK(!post(qp, IBV_WR_RDMA_WRITE, 1, port.max_msg_sz));
    for (int posted = 2; posted < device.max_qp_wr; posted++)
        CHECK(!post(qp, IBV_WR_RDMA_WRITE, device.max_sge, 8));
    CHECK(post(qp, IBV_WR_RDMA_WRITE, 1, 8) == ENOMEM);
}

int main(int argc, char **argv)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    CHECK(argc == 3 && list && (context = ibv_open_device(list[0])));
    CHECK(!ibv_query_device(context, &device) && !ibv_query_port(context, 1, &port));
    counts();
    locked_memory(atol(argv[2]));
    struct ibv_qp *qp = sizes(atoi(argv[1]));
    connect_to_itself(qp);
    requests(qp);
    puts("every limit holds");
}
