/*
 * A posted receive's region is deregistered before the message arrives.
 *
 * options: --strict
 * shm iwarp: strict: * has lkey 0x*, whose region was deregistered
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    b.mr = ibv_reg_mr(pd, b.buffer, SIZE, ALL);
    struct ibv_mr theirs = *b.mr;
    MUST(!receive(&b, 64));
    if (wrong) /* The mistake. */
        ibv_dereg_mr(b.mr);
    MUST(!post(&a, .remote = &theirs) && completes(&b) && completes(&a) && !ibv_dereg_mr(b.mr));
    return finish();
}
