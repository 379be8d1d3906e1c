/*
 * ibv_destroy_cq waits for ever for an event that was never acknowledged.
 *
 * options: --strict
 * shm: strict: a call hangs: * 1 of its object's events, which were never acknowledged
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    a.cq = ibv_create_cq(context, 16, NULL, channel, 0);
    create();
    join();
    MUST(!ibv_req_notify_cq(a.cq, 0) && !post(&a, .opcode = IBV_WR_RDMA_WRITE));
    struct ibv_cq *cq;
    void *cq_context;
    MUST(!ibv_get_cq_event(channel, &cq, &cq_context) && completes(&a));
    if (!wrong) /* The mistake. */
        ibv_ack_cq_events(cq, 1);
    MUST(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq) && !ibv_destroy_comp_channel(channel));
    a = (struct end){0};
    return finish();
}
