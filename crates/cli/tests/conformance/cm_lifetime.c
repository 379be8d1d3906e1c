/* rdma_cm: ports, channels, migration, disconnection and death. */
#include "suite.h"

#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>

static int bind_to(struct rdma_cm_id *id, uint16_t port)
{
    struct sockaddr_storage address = local_address;
    ((struct sockaddr_in *)&address)->sin_port = port;
    return rdma_bind_addr(id, (struct sockaddr *)&address);
}

CASE(a_port_can_be_bound_again_while_a_child_starts, SOLO | IB_CM)
{
    if (client)
        return;
    struct rdma_cm_id *owner = cm_id(RDMA_PS_TCP);
    OK(bind_to(owner, 0));
    OK(rdma_listen(owner, 1));
    uint16_t port = rdma_get_src_port(owner);
    start_slow_child();
    OK(rdma_destroy_id(owner));
    OK(bind_to(cm_id(RDMA_PS_TCP), port));
    CHECK(wait(NULL) > 0);
}

CASE(a_port_has_one_owner_per_port_space, SOLO | IB_CM)
{
    struct rdma_cm_id *owner = cm_id(RDMA_PS_TCP), *rival = cm_id(RDMA_PS_TCP);
    uint16_t port;
    if (server) {
        cm_listen(owner);
        port = rdma_get_src_port(owner);
    } else {
        HEAR(port);
    }
    FAILS_WITH(bind_to(rival, port), EADDRINUSE);
    barrier();
    if (server) {
        OK(bind_to(cm_id(RDMA_PS_UDP), port));
        OK(rdma_destroy_id(owner));
    }
    barrier();
    if (client)
        OK(bind_to(rival, port));
}

CASE(a_roce_port_that_was_taken_is_tried_again, WIRE)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    struct sockaddr_in any = {AF_INET}, roce = {AF_INET, htons(4791)};
    if (client) {
        cm_resolve(id);
    } else {
        int squatter = socket(AF_INET, SOCK_DGRAM, 0);
        OK(bind(squatter, (struct sockaddr *)&roce, sizeof roce));
        struct rdma_cm_id *deaf = cm_id(RDMA_PS_TCP);
        OK(rdma_bind_addr(deaf, (struct sockaddr *)&any));
        OK(rdma_listen(deaf, 1));
        OK(close(squatter));
        sleep_ms(1000); /* the life of a refusal */
        OK(rdma_bind_addr(id, (struct sockaddr *)&any));
        OK(rdma_listen(id, 1));
        uint16_t port = rdma_get_src_port(id);
        TELL(port);
    }
    works(cm_join(id, SHAPE(), PARAM()));
}

CASE(calls_out_of_order_are_refused, SOLO)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    FAILS_WITH(rdma_create_qp(id, lone_end()->pd, &attr), EINVAL);
    FAILS_WITH(rdma_reject(id, NULL, 0), EINVAL);
    OK(bind_to(id, 0));
    FAILS_WITH(bind_to(id, 0), EINVAL);
    OK(rdma_resolve_addr(id, NULL, LOCAL, 10000));
    cm_event(ADDR_RESOLVED);
    FAILS_WITH(rdma_connect(id, PARAM()), EINVAL);
    FAILS_WITH(rdma_disconnect(id), EINVAL);
    OK(rdma_destroy_id(id));
    FAILS_WITH(rdma_ack_cm_event(NULL), EINVAL);
}

CASE(a_foreign_address_cannot_be_bound, SOLO)
{
    struct sockaddr_in foreign = {AF_INET, .sin_addr = {inet_addr("192.0.2.99")}};
    EQ(rdma_bind_addr(cm_id(RDMA_PS_TCP), (struct sockaddr *)&foreign), -1);
    CHECK(errno == EADDRNOTAVAIL || errno == ENODEV);
}

static int get_event(void *channel)
{
    struct rdma_cm_event *event;
    return rdma_get_cm_event(channel, &event);
}

CASE(waiting_can_be_interrupted_cancelled_or_declined, ANY)
{
    check_interruptible(get_event, cm_channel());
    check_cancellable(get_event, cm_channel());
    set_nonblocking(cm_channel()->fd);
    FAILS_WITH(get_event(cm_channel()), EAGAIN);
    works(cm_pair(PARAM()));
}

static void *wait_for_an_event(void *channel) { return (void *)(intptr_t)get_event(channel); }

/* As rping does it, whose event thread ends the program if its wait fails. */
CASE(destroying_a_channel_leaves_its_waiter_asleep, SOLO)
{
    struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
    pthread_t thread = blocked_thread(wait_for_an_event, channel);
    rdma_destroy_event_channel(channel);
    sleep_ms(QUIET_MS);
    void *result;
    OK(pthread_cancel(thread));
    UNTIL(!pthread_tryjoin_np(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

static int destroy_id(void *id) { return rdma_destroy_id(id); }
static void acknowledge(void *event) { OK(rdma_ack_cm_event(event)); }

static struct rdma_cm_id *with_unread_event(void)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer_address, 10000));
    CHECK(readable(cm_channel()->fd, TIME_LIMIT * 1000));
    return id;
}

CASE(destroying_an_id_waits_for_acknowledgements, SOLO)
{
    struct rdma_cm_id *id = with_unread_event();
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(cm_channel(), &event));
    check_waits_for_ack(destroy_id, id, acknowledge, event);
}

CASE(destroying_an_id_withdraws_unread_events, SOLO)
{
    OK(rdma_destroy_id(with_unread_event()));
    no_cm_event();
}

CASE(migration_takes_unread_events_along, SOLO)
{
    struct rdma_event_channel *other = MADE(rdma_create_event_channel());
    struct rdma_cm_id *id = with_unread_event();
    OK(rdma_migrate_id(id, other));
    CHECK(id->channel == other);
    no_cm_event();
    CHECK(expect_cm_event(HERE, other, RDMA_CM_EVENT_ADDR_RESOLVED).event.id == id);
    OK(rdma_destroy_id(id));
    rdma_destroy_event_channel(other);
}

static void check_migration(bool before_connecting)
{
    if (server) {
        works(cm_pair(PARAM()));
        return;
    }
    struct rdma_cm_id *id;
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    cm_resolve(id);
    struct end *e = make_end(SHAPE(), id);
    if (before_connecting)
        OK(rdma_migrate_id(id, cm_channel()));
    OK(rdma_connect(id, PARAM()));
    if (before_connecting)
        cm_event(ESTABLISHED);
    else
        OK(rdma_migrate_id(id, cm_channel()));
    no_cm_event();
    swap_cards(e);
    works(e);
}

CASE(migrating_before_connecting_delivers_the_event, ANY) { check_migration(true); }
CASE(migrating_after_connecting_delivers_none, ANY) { check_migration(false); }

/* Nothing follows DISCONNECTED but, over the IB CM, the end of time-wait. */
static void check_closed(struct end *e)
{
    receive_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
    if (has(IB_CM))
        CHECK(cm_event(TIMEWAIT_EXIT).event.id == e->id);
    no_cm_event();
}

static struct end *with_a_receive(void)
{
    struct end *e = cm_pair(PARAM());
    works(e);
    post_receive(e, 1, 0, 8);
    barrier();
    return e;
}

static void check_disconnection(bool first)
{
    struct end *e = with_a_receive();
    if (first)
        OK(rdma_disconnect(e->id));
    struct rdma_cm_event event = cm_event(DISCONNECTED).event;
    CHECK(event.id == e->id && !event.status);
    if (!first) {
        CHECK(has(IWARP) || state_of(e) == IBV_QPS_RTS); /* the event alone flushes nothing */
        OK(rdma_disconnect(e->id));
    }
    check_closed(e);
}

CASE(the_client_disconnects, ANY) { check_disconnection(client); }
CASE(the_server_disconnects, ANY) { check_disconnection(server); }

CASE(both_disconnect_at_once, ANY)
{
    struct end *e = with_a_receive();
    OK(rdma_disconnect(e->id));
    cm_event(DISCONNECTED);
    check_closed(e);
}

CASE(destroying_an_id_disconnects, ANY)
{
    with_a_receive();
    if (client)
        destroy_ends();
    else
        cm_event(DISCONNECTED);
}

/* The server is as if preempted between an empty poll and a look at its channel. */
static void check_disconnection_waits(bool polls_again)
{
    const double PATIENCE = 0.25;
    struct end *e = with_a_receive();
    if (client) {
        barrier();
        perform(e, IBV_WR_SEND, .length = 8);
        OK(rdma_disconnect(e->id));
        barrier();
        return;
    }
    struct ibv_wc wc;
    EQ(ibv_poll_cq(e->recv_cq, 1, &wc), 0);
    double start = now();
    barrier();
    if (polls_again) {
        barrier();
        CHECK(!readable(cm_channel()->fd, QUIET_MS) || now() - start >= PATIENCE);
        received(e, 1);
        cm_event(DISCONNECTED);
    } else {
        cm_event(DISCONNECTED);
        CHECK(now() - start >= PATIENCE);
        received(e, 1);
        barrier();
    }
}

CASE(disconnected_follows_the_last_completion, EXACT) { check_disconnection_waits(true); }
CASE(disconnected_waits_a_while_for_the_next_poll, EXACT) { check_disconnection_waits(false); }

CASE(connections_outlive_their_listener, ANY)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    struct end *e = cm_join(id, SHAPE(), PARAM());
    if (server)
        OK(rdma_destroy_id(id));
    works(e);
}

CASE(connecting_again_and_again, ANY)
{
    REPEAT(round, 30) {
        struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
        struct end *e = cm_join(id, SHAPE(), PARAM());
        works(e);
        OK(rdma_disconnect(e->id));
        cm_event(DISCONNECTED);
        destroy_ends();
        if (server)
            OK(rdma_destroy_id(id));
    }
}

static void check_death(bool victim)
{
    if (victim)
        become_mortal();
    struct end *e = with_a_receive();
    if (victim)
        raise(SIGKILL);
    barrier();
    CHECK(readable(cm_channel()->fd, 2000));
    CHECK(cm_event(DISCONNECTED).event.id == e->id);
    OK(rdma_disconnect(e->id));
    receive_ends(e, 1, IBV_WC_WR_FLUSH_ERR);
}

CASE(a_killed_server_disconnects, ANY) { check_death(server); }
CASE(a_killed_client_disconnects, ANY) { check_death(client); }

CASE(a_killed_listener_frees_its_port, SOLO)
{
    uint16_t port;
    if (server) {
        become_mortal();
        cm_prepare(RDMA_PS_TCP);
        raise(SIGKILL);
    }
    HEAR(port);
    barrier();
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    OK(bind_to(id, port));
    OK(rdma_listen(id, 1));
}

CASE(a_stopped_listener_answers_when_it_resumes, EXACT)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (server) {
        freeze();
        works(cm_join(id, SHAPE(), PARAM()));
        return;
    }
    struct end *e = make_end(SHAPE(), id);
    barrier();
    OK(rdma_connect(id, PARAM()));
    no_cm_event();
    barrier();
    cm_event(ESTABLISHED);
    swap_cards(e);
    works(e);
}

static size_t heap_after_a_round_of_channels(void)
{
    for (int i = 0; i < 1000; i++) {
        struct rdma_event_channel *channel = rdma_create_event_channel();
        CHECK(channel);
        rdma_destroy_event_channel(channel);
    }
    return mallinfo2().uordblks;
}

CASE(destroyed_channels_give_their_memory_back, SOLO | EXACT)
{
    size_t before = heap_after_a_round_of_channels();
    CHECK(heap_after_a_round_of_channels() < before + 16000);
}
