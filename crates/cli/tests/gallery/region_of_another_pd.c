/*
 * A Send's region is not in the QP's protection domain.
 *
 * options: --explain
 * shm: IBV_WC_LOC_PROT_ERR * of another protection domain
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_pd *domain = wrong ? ibv_alloc_pd(context) : pd; /* The mistake. */
    struct ibv_mr *mr = ibv_reg_mr(domain, pages(), SIZE, 0);
    MUST(!receive(&b, 64) && !post(&a, .local = mr) && completes(&a));
    MUST(!ibv_dereg_mr(mr));
    return finish();
}
