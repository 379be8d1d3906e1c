/*
 * A region allows remote writes but no local ones.
 *
 * options: --explain
 * shm: ibv_reg_mr failed with EINVAL * need IBV_ACCESS_LOCAL_WRITE
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    int local = wrong ? 0 : IBV_ACCESS_LOCAL_WRITE; /* The mistake. */
    region(pages(), SIZE, IBV_ACCESS_REMOTE_WRITE | local);
    return finish();
}
