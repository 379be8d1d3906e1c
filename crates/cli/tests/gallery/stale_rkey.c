/*
 * The peer has deregistered the region that a Read names.
 *
 * options: --explain
 * shm: IBV_WC_REM_ACCESS_ERR * the peer QP * whose region was deregistered
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr *mr = ibv_reg_mr(pd, pages(), SIZE, ALL), theirs = *mr;
    if (wrong) /* The mistake. */
        ibv_dereg_mr(mr);
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .remote = &theirs) && completes(&a));
    MUST(!ibv_dereg_mr(mr));
    return finish();
}
