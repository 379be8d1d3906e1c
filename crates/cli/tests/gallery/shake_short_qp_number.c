/*
 * A QP number is exchanged in a field of 20 bits.
 *
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    a.attr.dest_qp_num &= wrong ? 0xfffff : 0xffffff; /* The mistake. */
    join();
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE) && completes(&a));
    return finish();
}
