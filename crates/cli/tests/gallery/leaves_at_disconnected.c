/*
 * A server that has found its CQ empty takes DISCONNECTED to mean that no message is left.
 *
 * options: --explain
 * shm: relies on the leniency held-disconnect
 * explore: exit status
 */
#include "common/gallery.h"

#include <poll.h>

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    struct rdma_cm_id *client = route_to(listener(), 0);
    struct ibv_wc wc;
    MUST(establish(client) && !receive(&b, 64) && !ibv_poll_cq(b.cq, 1, &wc));
    MUST(!post(&a) && completes(&a) && !rdma_disconnect(client));
    bool has_ended = poll(&(struct pollfd){events->fd, POLLIN}, 1, 100) == 1;
    bool gives_up = wrong && has_ended; /* The mistake. */
    MUST(!gives_up && completes(&b));
    return finish();
}
