/*
 * A Send has no RNR retries, and the next receive is posted only after it.
 *
 * options: --explain
 * shm roce: relies on the leniency rnr-retries
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    a.attr.rnr_retry = wrong ? 0 : 7; /* The mistake. */
    create();
    join();
    MUST(!receive(&b, 64) && !post(&a) && completes(&a) && completes(&b));
    MUST(!post(&a));
    usleep(50000);
    MUST(!receive(&b, 64) && completes(&a) && completes(&b));
    return finish();
}
