/*
 * The peer is named by LID alone, as on InfiniBand.
 *
 * options: --strict
 * shm: strict: * the address has no GRH
 * explore: finding * no GRH
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    a.attr.ah_attr.is_global = !wrong; /* The mistake. */
    join();
    MUST(!receive(&b, 64) && !post(&a) && completes(&a));
    return finish();
}
