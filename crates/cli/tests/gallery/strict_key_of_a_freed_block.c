/*
 * The peer still reads a block that has been freed.
 *
 * options: --strict
 * shm roce iwarp: strict: * is used at 0x* after that memory was freed or mapped anew
 * shm: the memory was given up here
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    char *block = malloc(256);
    struct ibv_mr *mr = region(block, 256, ALL);
    if (wrong) /* The mistake. */
        free(block);
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .remote = mr) && completes(&a));
    if (!wrong)
        free(block);
    return finish();
}
