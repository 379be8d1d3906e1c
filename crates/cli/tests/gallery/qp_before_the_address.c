/*
 * An id is given a QP before it has an address, and so a device.
 *
 * options: --explain
 * shm iwarp: rdma_create_qp failed with EINVAL * the id has no device yet
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct rdma_cm_id *id = wrong ? new_id() : route_to(listener(), 0); /* The mistake. */
    MUST(!rdma_create_qp(id, pd, &a.init));
    rdma_destroy_qp(id);
    return finish();
}
