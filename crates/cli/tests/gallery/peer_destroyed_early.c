/*
 * The peer's QP is gone when a request arrives.
 *
 * options: --explain
 * shm: retries ran out: the peer QP 0x* does not exist
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    if (wrong) /* The mistake. */
        ibv_destroy_qp(b.qp);
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE) && completes(&a));
    return finish();
}
