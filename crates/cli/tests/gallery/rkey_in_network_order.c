/*
 * The rkey is converted to network order, and not back.
 *
 * options: --explain
 * shm: IBV_WC_REM_ACCESS_ERR * which is a valid key with its bytes reversed
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr theirs = *b.mr;
    theirs.rkey = wrong ? htonl(b.mr->rkey) : b.mr->rkey; /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .remote = &theirs) && completes(&a));
    return finish();
}
