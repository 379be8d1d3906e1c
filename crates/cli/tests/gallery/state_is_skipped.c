/*
 * A QP goes from INIT straight to RTS.
 *
 * options: --explain
 * shm: ibv_modify_qp failed * INIT->RTS: there is no such transition
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    raise_to(&a, wrong ? IBV_QPS_INIT : IBV_QPS_RTR); /* The mistake. */
    move(&a, IBV_QPS_RTS);
    return finish();
}
