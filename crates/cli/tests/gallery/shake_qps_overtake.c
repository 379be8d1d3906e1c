/*
 * Data goes by one QP, and the news of it by another.
 *
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct end c = a, d = b;
    create();
    join();
    create_pair(&c, &d);
    raise_to(&c, IBV_QPS_RTS);
    raise_to(&d, IBV_QPS_RTS);
    memset(a.buffer, 1, 64);
    MUST(!receive(&b, 64) && !receive(&d, 64) && !post(&a));
    MUST(wrong || completes(&a)); /* The mistake. */
    MUST(!post(&c) && completes(&d) && b.buffer[0] == 1);
    MUST(completes(&b) && completes(&c) && (!wrong || completes(&a)));
    destroy_queues(&c);
    destroy_queues(&d);
    return finish();
}
