/*
 * A cache of registrations misses that the memory at its address has been mapped anew.
 *
 * options: --strict
 * shm roce iwarp: strict: * is used at 0x* after that memory was freed or mapped anew
 * shm: the memory was given up here
 * explore: finding * freed or mapped anew
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    char *buffer = pages();
    struct ibv_mr *cached = region(buffer, SIZE, ALL);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    MUST(mmap(buffer, SIZE, PROT_READ | PROT_WRITE, flags, -1, 0) == buffer);
    if (!wrong) /* The mistake. */
        cached = region(buffer, SIZE, ALL);
    MUST(!receive(&b, 64) && !post(&a, .local = cached) && completes(&a) && completes(&b));
    return finish();
}
