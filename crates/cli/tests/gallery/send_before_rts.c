/*
 * A request is posted while the QP is only ready to receive.
 *
 * options: --explain
 * shm: ibv_post_send failed with EINVAL * QP 0x*: the QP is in state RTR
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    raise_to(&b, IBV_QPS_RTR);
    raise_to(&a, wrong ? IBV_QPS_RTR : IBV_QPS_RTS); /* The mistake. */
    MUST(!receive(&b, 64) && !post(&a) && completes(&a));
    return finish();
}
