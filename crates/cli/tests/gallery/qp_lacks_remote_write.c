/*
 * The region allows Writes, but the peer's QP does not.
 *
 * options: --explain
 * shm: IBV_WC_REM_INV_REQ_ERR * the peer QP * lacks IBV_ACCESS_REMOTE_WRITE in its qp_access_flags
 * roce: IBV_EVENT_QP_REQ_ERR: the QP lacks IBV_ACCESS_REMOTE_WRITE
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    b.attr.qp_access_flags = wrong ? 0 : IBV_ACCESS_REMOTE_WRITE; /* The mistake. */
    join();
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE) && completes(&a));
    return finish();
}
