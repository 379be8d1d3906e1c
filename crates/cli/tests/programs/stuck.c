/* Leaves something for `softverbs status` to show, and waits: a QP whose Sends find no receive, and
 * one that runs out of retries because its peer is still in INIT. */

#include <infiniband/verbs.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "check.h"

static struct ibv_pd *pd;
static struct ibv_cq *cq;

static struct ibv_qp *new_qp(void)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {8, 4, 1, 1}, .qp_type = IBV_QPT_RC};
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    CHECK(qp &&
          !ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    return qp;
}

static void send_to(struct ibv_qp *qp, struct ibv_qp *peer, int count, int timeout)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp_num,
        .ah_attr.port_num = 1,
        .min_rnr_timer = 24,
        .timeout = timeout,
        .retry_cnt = 2,
        .rnr_retry = 7,
    };
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_SEND};
    while (count--)
        CHECK(!ibv_post_send(qp, &wr, &bad));
}

int main(void)
{
    prctl(PR_SET_NAME, "a\x1b[2J\n\xc2\x9b\xff)");
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    pd = ibv_alloc_pd(context);
    cq = ibv_create_cq(context, 16, NULL, NULL, 0);
    struct ibv_qp *waiting = new_qp(), *failing = new_qp(), *unready = new_qp();
    struct ibv_recv_wr *bad, receive = {0};
    CHECK(!ibv_post_recv(unready, &receive, &bad));
    send_to(waiting, waiting, 3, 0);
    send_to(failing, unready, 1, 12);
    puts("ready");
    fflush(stdout);
    pause();
}
