/*
 * The peer is given a region's lkey.
 *
 * options: --strict
 * shm: strict: * at the peer QP * has rkey 0x*, which is the lkey of its region
 * roce iwarp: strict: * has rkey 0x*, which is the lkey of its region
 * explore: finding * which is the lkey of its region
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr theirs = *b.mr;
    theirs.rkey = wrong ? b.mr->lkey : b.mr->rkey; /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .remote = &theirs) && completes(&a));
    return finish();
}
