/*
 * The rkey is not the one that the peer gave.
 *
 * options: --explain
 * shm: IBV_WC_REM_ACCESS_ERR * has rkey 0x*, which names no region
 * iwarp: IBV_WC_REM_ACCESS_ERR * invalid STag
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr theirs = *b.mr;
    theirs.rkey = wrong ? ~b.mr->rkey : b.mr->rkey; /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .remote = &theirs) && completes(&a));
    return finish();
}
