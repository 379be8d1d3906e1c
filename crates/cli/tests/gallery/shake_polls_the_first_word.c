/*
 * The target of a Write waits for its first word, and then reads the rest.
 *
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    for (char round = 1; round <= 4; round++) {
        memset(a.buffer, round, 64);
        MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE));
        await_byte(b.buffer + (wrong ? 0 : 63), round); /* The mistake. */
        MUST(!memcmp(a.buffer, b.buffer, 64) && completes(&a));
    }
    return finish();
}
