/*
 * An attribute that RTR requires is left out of the mask.
 *
 * options: --explain
 * shm: ibv_modify_qp failed with EINVAL (Invalid argument): QP 0x* INIT->RTR: the mask lacks IBV_QP_MIN_RNR_TIMER
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    move(&a, IBV_QPS_INIT);
    a.attr.qp_state = IBV_QPS_RTR;
    int mask = wrong ? RTR_MASK & ~IBV_QP_MIN_RNR_TIMER : RTR_MASK; /* The mistake. */
    MUST(!ibv_modify_qp(a.qp, &a.attr, mask));
    return finish();
}
