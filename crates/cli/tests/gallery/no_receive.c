/*
 * A Send finds no receive, and may not wait for one.
 *
 * options: --explain
 * shm roce: IBV_WC_RNR_RETRY_EXC_ERR (status 13, * the peer QP * has no receive posted
 * iwarp: IBV_EVENT_QP_REQ_ERR: the QP has no receive posted
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    a.attr.rnr_retry = 0;
    join();
    if (!wrong) /* The mistake. */
        MUST(!receive(&b, 64));
    MUST(!post(&a) && completes(&a) && completes(&b));
    return finish();
}
