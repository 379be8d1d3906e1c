/*
 * The target waits for a Write's last word, in a region that has asked for relaxed ordering.
 *
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    char *target = pages();
    int ordering = wrong ? IBV_ACCESS_RELAXED_ORDERING : 0; /* The mistake. */
    struct ibv_mr *mr = region(target, SIZE, ALL | ordering);
    for (char round = 1; round <= 4; round++) {
        memset(a.buffer, round, 64);
        MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE, .remote = mr));
        await_byte(target + 63, round);
        MUST(!memcmp(a.buffer, target, 64) && completes(&a));
    }
    return finish();
}
