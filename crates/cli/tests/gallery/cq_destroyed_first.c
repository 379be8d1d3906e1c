/*
 * A CQ is destroyed before its QP.
 *
 * options: --explain
 * shm: ibv_destroy_cq failed with EBUSY (Device or resource busy): it is still used by 1 ibv_qp
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    if (!wrong) /* The mistake. */
        MUST(!ibv_destroy_qp(a.qp));
    MUST(!ibv_destroy_cq(a.cq));
    a = (struct end){0};
    return finish();
}
