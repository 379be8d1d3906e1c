/*
 * An id resolves its route before its address.
 *
 * options: --explain
 * shm: rdma_resolve_route failed with EINVAL * cannot resolve a route for an id that is not bound
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct sockaddr *server = rdma_get_local_addr(listener());
    struct rdma_cm_id *id = new_id();
    if (!wrong) /* The mistake. */
        MUST(!rdma_resolve_addr(id, NULL, server, 1000));
    MUST(!rdma_resolve_route(id, 1000));
    return finish();
}
