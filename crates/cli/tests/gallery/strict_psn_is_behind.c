/*
 * The first Write is taken for a duplicate, and acknowledged without being placed.
 *
 * options: --strict
 * shm: strict: * the peer QP 0x* expects PSN 1, we sent 0
 * roce: strict: * expects PSN 1, its peer sent 0
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    b.attr.rq_psn = wrong ? 1 : 0; /* The mistake. */
    join();
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE) && completes(&a));
    return finish();
}
