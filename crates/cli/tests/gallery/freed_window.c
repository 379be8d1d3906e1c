/*
 * A Read names a window that has been freed.
 *
 * options: --explain
 * shm: IBV_WC_REM_ACCESS_ERR * the peer QP * whose window was freed
 * roce iwarp: IBV_EVENT_QP_ACCESS_ERR: * whose window was freed
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
    struct ibv_mr theirs = *region(pages(), SIZE, ALL | IBV_ACCESS_MW_BIND);
    struct ibv_mw_bind bind = {
        1, IBV_SEND_SIGNALED, {&theirs, (uintptr_t)theirs.addr, SIZE, IBV_ACCESS_REMOTE_READ}};
    MUST(window && !ibv_bind_mw(b.qp, window, &bind) && completes(&b));
    theirs.rkey = window->rkey;
    if (wrong) /* The mistake. */
        ibv_dealloc_mw(window);
    MUST(!post(&a, .opcode = IBV_WR_RDMA_READ, .remote = &theirs) && completes(&a));
    MUST(!ibv_dealloc_mw(window));
    return finish();
}
