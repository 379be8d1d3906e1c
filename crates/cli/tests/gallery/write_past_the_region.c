/*
 * A Write ends beyond the peer's region.
 *
 * options: --explain
 * shm: IBV_WC_REM_ACCESS_ERR (status 10, * the peer QP *Write of 4096 B at 0x* ends 32 B past region 0x* (pid *)
 * roce: IBV_WC_REM_ACCESS_ERR * refused it: the rkey, the range
 * iwarp: the peer ended the iWARP stream: tagged segment outside the region
 * shm roce iwarp: IBV_EVENT_QP_ACCESS_ERR: at the QP, Write of * ends 32 B past region
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    size_t offset = SIZE - 4096 + (wrong ? 32 : 0); /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE, .length = 4096, .offset = offset) && completes(&a));
    /* On iWARP only a later Read shows that it has arrived. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ) && completes(&a));
    return finish();
}
