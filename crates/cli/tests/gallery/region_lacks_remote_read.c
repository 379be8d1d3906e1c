/*
 * The peer's region was registered without the right to read it.
 *
 * options: --explain
 * shm: the peer QP *Read of 64 B * needs IBV_ACCESS_REMOTE_READ, which region 0x* lacks
 * iwarp: Read of 64 B * IBV_WC_REM_ACCESS_ERR * the region lacks the right
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr *mr = region(pages(), SIZE, wrong ? 0 : IBV_ACCESS_REMOTE_READ); /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .remote = mr) && completes(&a));
    return finish();
}
