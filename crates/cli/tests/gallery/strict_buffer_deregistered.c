/*
 * A region is deregistered before its Read has completed.
 *
 * options: --strict
 * shm iwarp: strict: * region 0x* was deregistered while Read of 64 B
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr *mr = ibv_reg_mr(pd, pages(), SIZE, ALL);
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .local = mr));
    if (!wrong) /* The mistake. */
        MUST(completes(&a));
    MUST(!ibv_dereg_mr(mr));
    return finish();
}
