/*
 * The peer's dest_qp_num is its own number.
 *
 * options: --explain
 * shm: retries ran out: the peer QP 0x* is connected to QP 0x*, not to us
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    b.attr.dest_qp_num = wrong ? b.qp->qp_num : a.qp->qp_num; /* The mistake. */
    join();
    MUST(!receive(&b, 64) && !post(&a) && completes(&a));
    return finish();
}
