/*
 * A client connects to another port than its server has.
 *
 * options: --explain
 * shm roce iwarp: rdma_cm id at 127.0.0.1:* to 127.0.0.1:*: RDMA_CM_EVENT_REJECTED: nothing listens on that port
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    MUST(establish(route_to(listener(), wrong ? 1 : 0))); /* The mistake. */
    return finish();
}
