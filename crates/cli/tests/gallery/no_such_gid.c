/*
 * The source GID index is one that the port does not have.
 *
 * options: --explain
 * shm: ibv_modify_qp failed * port 1 has no GID at the source index 99
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    a.attr.ah_attr.grh.sgid_index = wrong ? 99 : 0; /* The mistake. */
    join();
    return finish();
}
