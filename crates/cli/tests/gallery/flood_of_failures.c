/*
 * One mistake in a loop draws a few messages and a count.
 *
 * options: --explain
 * shm: ibv_post_recv failed with ENOMEM * the queue is full: it holds 16 requests
 * shm: 979 more messages like those above were not shown
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    move(&a, IBV_QPS_INIT);
    for (int i = 0; i < (wrong ? 1000 : 16); i++) /* The mistake. */
        receive(&a, 64);
    return finish();
}
