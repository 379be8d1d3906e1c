/*
 * The event of rdma_resolve_addr is fetched without waiting for it.
 *
 * explore: exit status
 */
#include "common/gallery.h"

#include <fcntl.h>

int main(int argc, char **argv)
{
    start(argc, argv);
    struct rdma_cm_id *server = listener();
    MUST(!fcntl(events->fd, F_SETFL, wrong ? O_NONBLOCK : 0)); /* The mistake. */
    MUST(!rdma_resolve_addr(new_id(), NULL, rdma_get_local_addr(server), 1000));
    MUST(next_event() == RDMA_CM_EVENT_ADDR_RESOLVED);
    return finish();
}
