/* Many rdma_cm connections between two processes, each with a QP, and all begun at once. */

#include "scale.h"

#include <rdma/rdma_cma.h>

#define TIMEOUT_MS 10000

static void add_qp(struct rdma_cm_id *id)
{
    static struct ibv_cq *cq;
    if (!cq) {
        CHECK(pd = ibv_alloc_pd(context = id->verbs));
        cq = make_cq(16, false);
    }
    struct ibv_qp_init_attr init = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    CHECK(!rdma_create_qp(id, pd, &init));
}

/* Takes each connection a step further, until `count` have reached `goal`. */
static void serve_events(struct rdma_event_channel *channel, enum rdma_cm_event_type goal,
                         int count)
{
    struct rdma_conn_param parameters = {.retry_count = 7, .rnr_retry_count = 7};
    while (count) {
        struct rdma_cm_event *event;
        CHECK(!rdma_get_cm_event(channel, &event));
        struct rdma_cm_id *id = event->id;
        enum rdma_cm_event_type type = event->event;
        CHECK(!rdma_ack_cm_event(event));
        if (type == RDMA_CM_EVENT_ADDR_RESOLVED) {
            CHECK(!rdma_resolve_route(id, TIMEOUT_MS));
        } else if (type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
            add_qp(id);
            CHECK(!rdma_connect(id, &parameters));
        } else if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
            add_qp(id);
            CHECK(!rdma_accept(id, &parameters));
        } else {
            if (type != goal)
                fprintf(stderr, "%s, with %d to go\n", rdma_event_str(type), count);
            CHECK(type == goal);
            count--;
        }
    }
}

void many_connections(int count)
{
    struct sockaddr_in *address = shared(sizeof *address);
    struct rdma_cm_id *ids[count], *listener;
    form_team(2);
    pin(rank);
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    if (rank == 1) {
        *address = (struct sockaddr_in){AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
        CHECK(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
        CHECK(!rdma_bind_addr(listener, (struct sockaddr *)address));
        CHECK(!rdma_listen(listener, count));
        address->sin_port = rdma_get_src_port(listener);
    }
    meet();
    double memory = memory_kib(), start = seconds();
    int descriptors = count_own("fd");
    for (int i = 0; rank == 0 && i < count; i++) {
        CHECK(!rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
        CHECK(!rdma_resolve_addr(ids[i], NULL, (struct sockaddr *)address, TIMEOUT_MS));
    }
    serve_events(channel, RDMA_CM_EVENT_ESTABLISHED, count);
    meet();
    double time = seconds() - start;
    report("seconds", time);
    report("us_each", time / count * 1e6);
    report("kib_each", team_sum(memory_kib() - memory) / (2 * count));
    report("more_descriptors", team_sum(count_own("fd") - descriptors));

    start = seconds();
    for (int i = 0; rank == 0 && i < count; i++)
        CHECK(!rdma_disconnect(ids[i]));
    if (rank == 1)
        serve_events(channel, RDMA_CM_EVENT_DISCONNECTED, count);
    meet();
    for (int i = 0; rank == 0 && i < count; i++) {
        rdma_destroy_qp(ids[i]);
        CHECK(!rdma_destroy_id(ids[i]));
    }
    report("seconds_to_close", seconds() - start);
    meet();
}
