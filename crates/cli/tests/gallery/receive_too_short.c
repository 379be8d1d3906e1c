/*
 * A Send is longer than the receive that it meets.
 *
 * options: --explain
 * shm: IBV_WC_REM_INV_REQ_ERR * the peer QP * has a receive of 32 B for a message of at least 64 B
 * shm roce iwarp: IBV_WC_LOC_LEN_ERR (status 1, * has a receive of 32 B
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    MUST(!receive(&b, wrong ? 32 : 64)); /* The mistake. */
    MUST(!post(&a) && completes(&a) && completes(&b));
    return finish();
}
