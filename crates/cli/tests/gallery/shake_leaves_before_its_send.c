/*
 * A sender destroys its QP without waiting for its last Send.
 *
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    MUST(!receive(&b, 64) && !post(&a));
    MUST(wrong || completes(&a)); /* The mistake. */
    MUST(!ibv_destroy_qp(a.qp));
    a.qp = NULL;
    struct ibv_wc wc;
    for (int polls = 0; !ibv_poll_cq(b.cq, 1, &wc); polls++)
        MUST(!usleep(1000) && (!wrong || polls < 200));
    return finish();
}
