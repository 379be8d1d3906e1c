/* Listens at the wildcard, connects to each address among its arguments from the same process and
 * channel, sends a message, and prints the device that each end was given. */

#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>

#include "check.h"

static struct rdma_event_channel *channel;

static struct rdma_cm_id *await(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event));
    if (event->event != type)
        printf("%s, status %d\n", rdma_event_str(event->event), event->status);
    CHECK(event->event == type);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void add_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr init = {.cap = {1, 1, 1, 1, 16}, .qp_type = IBV_QPT_RC};
    CHECK(!rdma_create_qp(id, NULL, &init));
}

static void converse(const char *ip, in_port_t port, int binds_first)
{
    struct sockaddr_in any = {AF_INET}, to = {AF_INET, port, {inet_addr(ip)}};
    struct rdma_cm_id *client, *server;
    CHECK(!rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
    CHECK(!binds_first || !rdma_bind_addr(client, (struct sockaddr *)&any));
    in_port_t bound = rdma_get_src_port(client);
    CHECK(!rdma_resolve_addr(client, NULL, (struct sockaddr *)&to, 1000));
    CHECK(await(RDMA_CM_EVENT_ADDR_RESOLVED) == client && !rdma_resolve_route(client, 1000));
    CHECK(!binds_first || rdma_get_src_port(client) == bound);
    await(RDMA_CM_EVENT_ROUTE_RESOLVED);
    add_qp(client);
    CHECK(!rdma_connect(client, NULL));
    add_qp(server = await(RDMA_CM_EVENT_CONNECT_REQUEST));

    char text[16] = "";
    struct ibv_mr *region = rdma_reg_msgs(server, text, sizeof text);
    struct ibv_wc done;
    CHECK(region && !rdma_post_recv(server, NULL, text, sizeof text, region));
    CHECK(!rdma_accept(server, NULL));
    await(RDMA_CM_EVENT_ESTABLISHED);
    await(RDMA_CM_EVENT_ESTABLISHED);
    CHECK(!rdma_post_send(client, NULL, "to", 3, NULL, IBV_SEND_INLINE));
    CHECK(rdma_get_recv_comp(server, &done) == 1 && done.status == IBV_WC_SUCCESS);
    printf("%s %s %s\n", client->verbs->device->name, text, server->verbs->device->name);
}

int main(int argc, char **argv)
{
    struct sockaddr_in any = {AF_INET};
    struct rdma_event_channel *first = rdma_create_event_channel();
    struct rdma_cm_id *listener;
    CHECK(first && (channel = rdma_create_event_channel()));
    /* The second round finds the port free on every device. */
    for (int round = 0; round < 2; round++) {
        CHECK(!rdma_create_id(first, &listener, NULL, RDMA_PS_TCP));
        CHECK(!rdma_set_option(listener, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){1}, 4));
        CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&any) && !rdma_listen(listener, 0));
        CHECK(!listener->verbs && !rdma_migrate_id(listener, channel));
        any.sin_port = rdma_get_src_port(listener);
        for (int i = 1; i < argc; i++)
            converse(argv[i], any.sin_port, round);
        CHECK(!rdma_destroy_id(listener));
    }
}
