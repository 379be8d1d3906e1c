/* Listening, resolving and connecting through rdma_cm. */
#include "suite.h"

static struct rdma_event_channel *shared_channel;
static pid_t channel_owner;

struct rdma_event_channel *cm_channel(void)
{
    if (channel_owner != getpid()) {
        shared_channel = MADE(rdma_create_event_channel());
        channel_owner = getpid();
    }
    return shared_channel;
}

void close_cm_channel(void)
{
    if (channel_owner == getpid())
        rdma_destroy_event_channel(shared_channel);
    channel_owner = 0;
}

struct rdma_cm_id *cm_id(enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    OK(rdma_create_id(cm_channel(), &id, NULL, space));
    return id;
}

struct cm_event expect_cm_event(WHERE, struct rdma_event_channel *channel,
                                enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    if (!readable(channel->fd, TIME_LIMIT * 1000))
        fail_at(file, line, "timed out waiting for %s", rdma_event_str(type));
    OK(rdma_get_cm_event(channel, &event));
    /* Any connection that was closed earlier may leave time-wait at any moment. */
    if (event->event == RDMA_CM_EVENT_TIMEWAIT_EXIT && type != event->event) {
        OK(rdma_ack_cm_event(event));
        return expect_cm_event(file, line, channel, type);
    }
    if (event->event != type)
        fail_at(file, line, "%s with status %d, expected %s", rdma_event_str(event->event),
                event->status, rdma_event_str(type));
    struct cm_event copy = {.event = *event, .length = event->param.conn.private_data_len};
    if (copy.length)
        memcpy(copy.data, event->param.conn.private_data, copy.length);
    OK(rdma_ack_cm_event(event));
    return copy;
}

void cm_listen(struct rdma_cm_id *id)
{
    OK(rdma_bind_addr(id, LOCAL));
    OK(rdma_listen(id, 64));
    uint16_t port = rdma_get_src_port(id);
    CHECK(port);
    TELL(port);
}

void cm_resolve(struct rdma_cm_id *id)
{
    struct sockaddr_storage target = peer_address;
    HEAR(((struct sockaddr_in *)&target)->sin_port); /* at the same offset in both families */
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&target, 10000));
    if (id->channel == cm_channel())
        CHECK(cm_event(ADDR_RESOLVED).event.id == id);
    OK(rdma_resolve_route(id, 10000));
    if (id->channel == cm_channel())
        CHECK(cm_event(ROUTE_RESOLVED).event.id == id);
}

struct rdma_cm_id *cm_prepare(enum rdma_port_space space)
{
    struct rdma_cm_id *id = cm_id(space);
    (server ? cm_listen : cm_resolve)(id);
    return id;
}

struct end *cm_join(struct rdma_cm_id *id, struct shape shape, struct rdma_conn_param *param)
{
    struct end *e = make_end(shape, client ? id : cm_event(CONNECT_REQUEST).event.id);
    OK((client ? rdma_connect : rdma_accept)(e->id, param));
    CHECK(cm_event(ESTABLISHED).event.id == e->id);
    swap_cards(e);
    return e;
}
