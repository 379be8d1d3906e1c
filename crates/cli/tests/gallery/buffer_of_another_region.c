/*
 * A Send's buffer is not in the region of its lkey.
 *
 * options: --explain
 * shm roce iwarp: IBV_WC_LOC_PROT_ERR (status 4, * buffer of 64 B at 0x* starts 64 B before region
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr ours = *region(a.buffer + (wrong ? 64 : 0), 64, 0); /* The mistake. */
    ours.addr = a.buffer;
    MUST(!receive(&b, 64) && !post(&a, .local = &ours) && completes(&a));
    return finish();
}
