/*
 * A buffer is cleared after its receive has been posted.
 *
 * options: --strict
 * shm roce iwarp: strict: * the program wrote to the buffer at 0x* before receive * had completed
 * explore: finding * before receive
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    memset(b.buffer, wrong ? 1 : 0, 64);
    MUST(!receive(&b, 64));
    if (wrong) /* The mistake. */
        memset(b.buffer, 0, 64);
    MUST(!post(&a) && completes(&a) && completes(&b));
    return finish();
}
