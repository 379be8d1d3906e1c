/*
 * A buffer is used again before its Send has completed.
 *
 * options: --strict
 * shm roce iwarp: strict: * the buffer at 0x* was changed while Send of 64 B * was using it
 * explore: finding * was changed while Send
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    for (int i = 1; i <= 3; i++) {
        MUST(!receive(&b, 64) && !post(&a));
        if (wrong) /* The mistake. */
            memset(a.buffer, i, 64);
        MUST(completes(&a) && completes(&b));
        memset(a.buffer, 0, 64);
    }
    return finish();
}
