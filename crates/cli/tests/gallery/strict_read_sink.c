/*
 * The sink of an iWARP Read has only local write access.
 *
 * options: --strict
 * iwarp: strict: * the sink of an iWARP Read, region 0x*, lacks IBV_ACCESS_REMOTE_WRITE
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    int access = IBV_ACCESS_LOCAL_WRITE | (wrong ? 0 : IBV_ACCESS_REMOTE_WRITE); /* The mistake. */
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .local = region(pages(), SIZE, access)));
    MUST(completes(&a));
    return finish();
}
