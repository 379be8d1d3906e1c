/*
 * A QP asks for more than the device's limit.
 *
 * options: --explain
 * shm iwarp: ibv_create_qp failed with EINVAL * max_send_wr is 1000000, outside the range
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    a.init.cap.max_send_wr = wrong ? 1000000 : 1000; /* The mistake. */
    create();
    return finish();
}
