/*
 * The buffer of a receive on an SRQ is used as soon as the sender's completion has come.
 *
 * options: --strict
 * shm roce: strict: * the program wrote to the buffer at 0x* before receive * had completed
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1}});
    MUST(b.init.srq = srq);
    create();
    join();
    struct ibv_sge sge = {(uintptr_t)b.buffer, 64, b.mr->lkey};
    struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    MUST(!ibv_post_srq_recv(srq, &wr, &bad) && !post(&a) && completes(&a));
    if (wrong) /* The mistake. */
        b.buffer[0]++;
    MUST(completes(&b) && !ibv_destroy_qp(b.qp) && !ibv_destroy_srq(srq));
    b.qp = NULL;
    return finish();
}
