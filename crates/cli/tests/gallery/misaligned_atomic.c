/*
 * An atomic's address is not a multiple of 8.
 *
 * options: --explain
 * shm iwarp: atomic of 8 B at 0x*4 is not aligned to 8 bytes
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    size_t offset = wrong ? 4 : 8; /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .offset = offset));
    MUST(completes(&a));
    return finish();
}
