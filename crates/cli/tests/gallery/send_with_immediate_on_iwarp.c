/*
 * iWARP has immediate data only for Writes.
 *
 * options: --explain
 * iwarp: ibv_post_send failed * iWARP has no Send with immediate data
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    enum ibv_wr_opcode opcode =
        wrong ? IBV_WR_SEND_WITH_IMM : IBV_WR_RDMA_WRITE_WITH_IMM; /* The mistake. */
    MUST(!receive(&b, 64) && !post(&a, .opcode = opcode) && completes(&a) && completes(&b));
    return finish();
}
