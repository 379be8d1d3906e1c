/*
 * A server's initiator_depth is above its client's responder_resources.
 *
 * options: --strict
 * shm roce: strict: * max_rd_atomic is 4, but the peer QP 0x* has max_dest_rd_atomic 1
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    a.attr.max_dest_rd_atomic = wrong ? 1 : 4; /* The mistake. */
    MUST(establish(route_to(listener(), 0)));
    MUST(!post(&b, .opcode = IBV_WR_RDMA_READ) && completes(&b));
    return finish();
}
