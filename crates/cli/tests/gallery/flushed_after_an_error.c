/*
 * The program sees only a flush, since the error came as an event.
 *
 * options: --explain
 * shm: receive * IBV_WC_WR_FLUSH_ERR (status 5, Work Request Flushed Error): * ends 64 B past region
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    MUST(!receive(&b, 64));
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE, .offset = wrong ? SIZE : 0, .flags = 0)); /* The mistake. */
    MUST(!post(&a) && completes(&b) && completes(&a));
    return finish();
}
