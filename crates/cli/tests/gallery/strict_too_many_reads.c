/*
 * More Reads are outstanding than the peer serves at once, which it may happen to keep up with.
 *
 * options: --strict
 * roce: strict: * has max_dest_rd_atomic 1, and got more Reads or atomics than that at once
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    a.attr.max_rd_atomic = 16;
    b.attr.max_dest_rd_atomic = wrong ? 1 : 16; /* The mistake. */
    join();
    struct ibv_sge sge = {(uintptr_t)a.buffer, 64, a.mr->lkey};
    struct ibv_send_wr reads[16], *bad;
    for (int i = 0; i < 16; i++)
        reads[i] = (struct ibv_send_wr){.next = i < 15 ? &reads[i + 1] : NULL,
                                        .sg_list = &sge,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_RDMA_READ,
                                        .send_flags = i < 15 ? 0 : IBV_SEND_SIGNALED,
                                        .wr.rdma = {(uintptr_t)b.buffer, b.mr->rkey}};
    MUST(!ibv_post_send(a.qp, reads, &bad) && completes(&a));
    return finish();
}
