/*
 * The program exits with an event of the connection manager in hand.
 *
 * options: --strict
 * shm: strict: an event that this call fetched was never acknowledged
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct rdma_cm_event *event;
    MUST(!rdma_resolve_addr(new_id(), NULL, rdma_get_local_addr(listener()), 1000));
    MUST(!rdma_get_cm_event(events, &event));
    if (wrong) /* The mistake. */
        return 0;
    MUST(!rdma_ack_cm_event(event));
    return finish();
}
