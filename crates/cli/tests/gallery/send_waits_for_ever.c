/*
 * A Send finds no receive, and rnr_retry 7 has it wait for ever.
 *
 * options: --explain
 * shm: Send of 64 B * has waited 2 s: the peer QP * has no receive posted
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    if (!wrong) /* The mistake. */
        MUST(!receive(&b, 64));
    MUST(!post(&a) && completes(&a));
    return finish();
}
