/*
 * A CQ is polled after it has been destroyed.
 *
 * options: --strict
 * shm iwarp: strict: an ibv_cq is used after it was destroyed
 * shm: it was destroyed here
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
    struct ibv_wc wc;
    MUST(cq && !ibv_poll_cq(cq, 1, &wc) && !ibv_destroy_cq(cq));
    if (wrong) /* The mistake. */
        ibv_poll_cq(cq, 1, &wc);
    return finish();
}
