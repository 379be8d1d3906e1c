/*
 * A scatter/gather entry has its region's rkey.
 *
 * options: --strict
 * shm roce iwarp: strict: * has lkey 0x*, which is an rkey
 * explore: finding * which is an rkey
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr ours = *a.mr;
    ours.lkey = wrong ? a.mr->rkey : a.mr->lkey; /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE, .local = &ours) && completes(&a));
    return finish();
}
