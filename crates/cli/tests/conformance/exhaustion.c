/* A process that is out of descriptors or memory is refused, and its connections go on. */
#include "suite.h"

#include <stdio.h>
#include <sys/resource.h>

/* Sets a soft limit and returns the old one. */
static rlim_t limit(int resource, rlim_t most)
{
    struct rlimit old;
    OK(getrlimit(resource, &old));
    OK(setrlimit(resource, &(struct rlimit){most, old.rlim_max}));
    return old.rlim_cur;
}

CASE(without_descriptors, EXACT)
{
    struct end *e = cm_pair(PARAM());
    works(e);
    rlim_t old = limit(RLIMIT_NOFILE, 3);
    NULL_WITH(ibv_create_comp_channel(e->pd->context), EMFILE);
    NULL_WITH(ibv_open_device(e->pd->context->device), EMFILE);
    NULL_WITH(rdma_create_event_channel(), EMFILE);
    works(e);
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = e->shape.size);
    barrier();
    limit(RLIMIT_NOFILE, old);
    works(cm_pair(PARAM()));
}

static size_t address_space(void)
{
    size_t pages;
    FILE *file = MADE(fopen("/proc/self/statm", "r"));
    EQ(fscanf(file, "%zu", &pages), 1);
    fclose(file);
    return pages * getpagesize();
}

CASE(without_memory, EXACT)
{
    struct end *e = cm_pair(PARAM());
    works(e);
    struct ibv_device_attr most;
    OK(ibv_query_device(e->pd->context, &most));
    struct ibv_qp_init_attr qp = {.send_cq = e->send_cq, .recv_cq = e->recv_cq,
                                  .cap = {most.max_qp_wr, most.max_qp_wr, most.max_sge, most.max_sge, 1024},
                                  .qp_type = IBV_QPT_RC};
    struct ibv_srq *srq = MADE(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {4, most.max_srq_sge}}));
    struct ibv_srq_init_attr large = {.attr = {most.max_srq_wr, most.max_srq_sge}};

    rlim_t old = limit(RLIMIT_AS, address_space() + 8 * MIB);
    NULL_WITH(ibv_create_qp(e->pd, &qp), ENOMEM);
    NULL_WITH(ibv_create_srq(e->pd, &large), ENOMEM);
    EQ(ibv_modify_srq(srq, &large.attr, IBV_SRQ_MAX_WR), ENOMEM);
    works(e);
    limit(RLIMIT_AS, old);

    struct ibv_srq_attr unchanged;
    OK(ibv_query_srq(srq, &unchanged));
    EQ(unchanged.max_wr, 4);
    OK(ibv_destroy_srq(srq));
    OK(ibv_destroy_qp(MADE(ibv_create_qp(e->pd, &qp))));
}
