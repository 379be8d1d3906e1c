/*
 * The path MTUs differ, which short messages hide.
 *
 * options: --strict
 * shm: strict: * the peer QP 0x* has path MTU 512, and the sender has 1024
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    b.attr.path_mtu = wrong ? IBV_MTU_512 : IBV_MTU_1024; /* The mistake. */
    join();
    MUST(!receive(&b, 64) && !post(&a) && completes(&a));
    return finish();
}
