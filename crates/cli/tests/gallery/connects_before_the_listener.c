/*
 * The client connects, and only then does the server listen.
 *
 * options: --explain
 * shm roce iwarp: relies on the leniency late-listener
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    struct rdma_cm_id *server = bound_id();
    MUST(wrong || !rdma_listen(server, 1));
    request(route_to(server, 0));
    if (wrong) { /* The mistake. */
        usleep(20000);
        MUST(!rdma_listen(server, 1));
    }
    MUST(accept_request());
    return finish();
}
