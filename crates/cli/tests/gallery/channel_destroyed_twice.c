/*
 * An event channel is destroyed a second time.
 *
 * options: --explain
 * shm: relies on the leniency destroyed-channel
 * explore: finding * an rdma_event_channel is used after it was destroyed
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct rdma_event_channel *channel = rdma_create_event_channel();
    rdma_destroy_event_channel(channel);
    if (wrong) /* The mistake. */
        rdma_destroy_event_channel(channel);
    return finish();
}
