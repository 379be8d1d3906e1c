/*
 * A QP may issue more Reads at once than its peer serves.
 *
 * options: --strict
 * shm: strict: * max_rd_atomic is 4, but the peer QP 0x* has max_dest_rd_atomic 1
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    b.attr.max_dest_rd_atomic = wrong ? 1 : 4; /* The mistake. */
    join();
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ) && completes(&a));
    return finish();
}
