/*
 * The two ends disagree on the first PSN.
 *
 * options: --explain --patience 0
 * shm roce: retries ran out: the peer QP 0x* expects PSN 7, we sent 9
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    a.attr.sq_psn = 9;
    b.attr.rq_psn = wrong ? 7 : 9; /* The mistake. */
    join();
    MUST(!receive(&b, 64) && !post(&a) && completes(&a));
    return finish();
}
