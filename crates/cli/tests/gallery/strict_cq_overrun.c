/*
 * A CQ is smaller than the work that is outstanding, and most adapters round it up.
 *
 * options: --strict --explain
 * shm: strict: * CQ overrun: a completion found all 4 entries in use
 * shm: IBV_EVENT_CQ_ERR: CQ overrun
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    b.cq_size = wrong ? 4 : 5; /* The mistake. */
    create();
    join();
    for (int i = 0; i < 5; i++)
        MUST(!receive(&b, 64) && !post(&a) && completes(&a));
    return finish();
}
