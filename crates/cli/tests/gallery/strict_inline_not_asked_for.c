/*
 * A Send is inline, on a QP that asked for no inline data.
 *
 * options: --strict
 * shm: strict: * 64 B of inline data were posted, and max_inline_data is 0
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    a.init.cap.max_inline_data = wrong ? 0 : 64; /* The mistake. */
    create();
    join();
    MUST(!receive(&b, 64) && !post(&a, .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE));
    MUST(completes(&a));
    return finish();
}
