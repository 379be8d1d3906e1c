/*
 * Two ids bind to one port.
 *
 * options: --explain
 * shm iwarp: rdma_bind_addr failed with EADDRINUSE (Address already in use): 127.0.0.1:* is already bound
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct sockaddr_in address = listener()->route.addr.src_sin;
    if (!wrong) /* The mistake. */
        address.sin_port = 0;
    MUST(!rdma_bind_addr(new_id(), (struct sockaddr *)&address));
    return finish();
}
