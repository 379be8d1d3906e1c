/*
 * A mark is put in the buffer of a Read that has been posted.
 *
 * options: --strict
 * shm roce iwarp: strict: * the program wrote to the buffer at 0x* before Read of 64 B * had completed
 * explore: finding * before Read
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    if (!wrong)
        a.buffer[63] = 1;
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ));
    if (wrong) /* The mistake. */
        a.buffer[63] = 1;
    MUST(completes(&a));
    return finish();
}
