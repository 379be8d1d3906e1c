/*
 * No request is signalled, so no slot of the send queue is ever free again.
 *
 * options: --strict --explain
 * shm: strict: * the send queue is jammed: all of its 16 requests are unsignalled
 * shm: ibv_post_send failed with ENOMEM * the send queue is jammed
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    for (int i = 1; i <= 64; i++) {
        bool signal = !wrong && i % 16 == 0; /* The mistake. */
        MUST(!post(&a, .opcode = IBV_WR_RDMA_WRITE, .flags = signal ? IBV_SEND_SIGNALED : 0));
        MUST(!signal || completes(&a));
    }
    return finish();
}
