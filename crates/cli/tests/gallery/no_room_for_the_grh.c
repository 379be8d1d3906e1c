/*
 * A UD receive forgets the 40 bytes that come before the data.
 *
 * options: --explain
 * shm: dropped a message: * a receive of 64 B for a datagram of 64 B and its GRH
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    a.init.qp_type = b.init.qp_type = IBV_QPT_UD;
    create();
    join();
    struct ibv_ah *ah = ibv_create_ah(pd, &a.attr.ah_attr);
    MUST(ah && !receive(&b, wrong ? 64 : 40 + 64)); /* The mistake. */
    MUST(!post(&a, .ah = ah) && completes(&a) && completes(&b) && !ibv_destroy_ah(ah));
    return finish();
}
