/*
 * A buffer is freed before its Write has completed.
 *
 * options: --strict
 * shm iwarp: strict: * the buffer at 0x* was unmapped while Write
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE));
    if (wrong) /* The mistake. */
        munmap(a.buffer, SIZE);
    completes(&a);
    return finish();
}
