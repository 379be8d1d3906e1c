/*
 * The event of rdma_join_multicast is fetched without waiting for it.
 *
 * explore: exit status
 */
#include "common/gallery.h"

#include <arpa/inet.h>
#include <fcntl.h>

int main(int argc, char **argv)
{
    start(argc, argv);
    struct sockaddr_in here = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in group = {AF_INET, .sin_addr = {inet_addr("239.1.2.3")}};
    struct rdma_cm_id *id;
    MUST(!rdma_create_id(events, &id, NULL, RDMA_PS_UDP));
    MUST(!rdma_bind_addr(id, (struct sockaddr *)&here));
    MUST(!fcntl(events->fd, F_SETFL, wrong ? O_NONBLOCK : 0)); /* The mistake. */
    MUST(!rdma_join_multicast(id, (struct sockaddr *)&group, NULL));
    MUST(next_event() == RDMA_CM_EVENT_MULTICAST_JOIN);
    MUST(!rdma_destroy_id(id));
    return finish();
}
