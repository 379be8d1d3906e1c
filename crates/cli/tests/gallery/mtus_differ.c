/*
 * A long message crosses between QPs with different path MTUs.
 *
 * options: --explain
 * shm: IBV_WC_REM_INV_REQ_ERR * has path MTU 512, and the sender has 1024
 * roce: has path MTU 512, which a packet of 1024 B does not fit
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    b.attr.path_mtu = wrong ? IBV_MTU_512 : IBV_MTU_1024; /* The mistake. */
    join();
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE, .length = 4096) && completes(&a));
    return finish();
}
