/*
 * The peer's QP was never made ready to receive.
 *
 * options: --explain --patience 0
 * shm: IBV_WC_RETRY_EXC_ERR (status 12, transport retry counter exceeded): retries ran out: the peer QP 0x* is still in INIT
 * roce: dropped a message: the QP is still in INIT
 * roce: retries ran out: nothing came back from the peer QP
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    raise_to(&a, IBV_QPS_RTS);
    raise_to(&b, wrong ? IBV_QPS_INIT : IBV_QPS_RTR); /* The mistake. */
    MUST(!receive(&b, 64) && !post(&a) && completes(&a));
    return finish();
}
