/*
 * A datagram has another Q_Key than its receiver.
 *
 * options: --explain
 * shm roce: dropped a message: the QP has Q_Key 0x1234, and the datagram has 0x4321
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    a.init.qp_type = b.init.qp_type = IBV_QPT_UD;
    create();
    join();
    struct ibv_ah *ah = ibv_create_ah(pd, &a.attr.ah_attr);
    MUST(ah && !receive(&b, 40 + 64));
    MUST(!post(&a, .ah = ah, .qkey = wrong ? 0x4321 : QKEY)); /* The mistake. */
    MUST(completes(&a) && completes(&b) && !ibv_destroy_ah(ah));
    return finish();
}
