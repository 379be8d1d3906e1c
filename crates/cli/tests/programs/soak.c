/*
 * One process of scripts/soak. It serves every connection that comes, and connects to its peer
 * again and again, each time with a new QP, to move checked data by Write, Read, Send and atomics.
 *
 * usage: soak ADDRESS PORT PEER_ADDRESS PEER_PORT
 *
 * A connection may fail at any time. Wrong data, or a wait that never ends, ends the program.
 * For each connection that it has made it prints the rounds done, and "whole" or "broken".
 */
#include "check.h"

#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* Linux's CM takes 69 s to give up on a silent peer, and ours follows it. */
enum { SIZE = 128 << 10, PROBE_SECONDS = 2, HANG_SECONDS = 150, PAUSE_MICROSECONDS = 3000 };

struct memory {
    uint64_t count;
    uint8_t data[SIZE], copy[SIZE], message[SIZE];
};

struct offer {
    uint64_t address, rkey;
};

struct connection {
    struct rdma_cm_id *id;
    struct rdma_event_channel *events;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct memory *memory;
    struct offer peer;
    unsigned sending, received_length;
    bool receiving;
};

/* It has no QP if the peer has withdrawn its request meanwhile. */
static struct connection *equip(struct rdma_cm_id *id, struct rdma_event_channel *events)
{
    struct connection *c = calloc(1, sizeof *c);
    CHECK(c && (c->channel = ibv_create_comp_channel(id->verbs)));
    CHECK((c->cq = ibv_create_cq(id->verbs, 16, NULL, c->channel, 0)));
    struct ibv_qp_init_attr attr = {.send_cq = c->cq, .recv_cq = c->cq, .cap = {8, 1, 1, 1, 0},
                                    .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    CHECK(!rdma_create_qp(id, NULL, &attr) || errno == EINVAL);
    /* An access after the end then faults, and a leak of ours is not hidden in the heap. */
    c->memory = mmap(NULL, sizeof *c->memory, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC;
    CHECK((c->mr = ibv_reg_mr(id->pd, c->memory, sizeof *c->memory, access)));
    c->id = id, c->events = events;
    return c;
}

static void dismantle(struct connection *c)
{
    rdma_disconnect(c->id);
    if (c->id->qp)
        rdma_destroy_qp(c->id);
    CHECK(!ibv_dereg_mr(c->mr) && !ibv_destroy_cq(c->cq) && !ibv_destroy_comp_channel(c->channel));
    CHECK(!rdma_destroy_id(c->id) && !munmap(c->memory, sizeof *c->memory));
    rdma_destroy_event_channel(c->events);
    free(c);
}

/* Whether the next event is of this type. `offer` takes its private data. */
static bool happens(struct rdma_event_channel *events, enum rdma_cm_event_type type, struct offer *offer)
{
    struct rdma_cm_event *event;
    CHECK(poll(&(struct pollfd){events->fd, POLLIN}, 1, HANG_SECONDS * 1000) == 1);
    CHECK(!rdma_get_cm_event(events, &event));
    bool did = event->event == type;
    if (did && offer)
        memcpy(offer, event->param.conn.private_data, sizeof *offer);
    CHECK(!rdma_ack_cm_event(event));
    return did;
}

static void post(struct connection *c, enum ibv_wr_opcode opcode, void *local, size_t length, size_t offset)
{
    struct ibv_sge sge = {(uintptr_t)local, length, c->mr->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = length > 0, .opcode = opcode,
                                   .wr.rdma = {c->peer.address + offset, c->peer.rkey}};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        wr.wr.atomic = (__typeof__(wr.wr.atomic)){c->peer.address + offset, 1, 0, c->peer.rkey};
    CHECK(!ibv_post_send(c->id->qp, &wr, &bad));
    c->sending++;
}

static void expect_message(struct connection *c, void *buffer)
{
    CHECK(!rdma_post_recv(c->id, NULL, buffer, SIZE, c->mr));
    c->receiving = true;
}

/* Waits for all work, and returns false if the connection has failed. */
static bool settle(struct connection *c)
{
    for (time_t start = time(NULL); c->sending || c->receiving;) {
        struct ibv_wc wc;
        CHECK(time(NULL) - start < HANG_SECONDS && !ibv_req_notify_cq(c->cq, 0));
        if (ibv_poll_cq(c->cq, 1, &wc) == 1) {
            if (wc.status != IBV_WC_SUCCESS)
                return false;
            if (wc.opcode & IBV_WC_RECV)
                c->receiving = false, c->received_length = wc.byte_len;
            else
                c->sending--;
            continue;
        }
        struct pollfd both[] = {{c->channel->fd, POLLIN}, {c->events->fd, POLLIN}};
        /* The news of the peer's end may have been lost with the link. */
        if (!poll(both, 2, PROBE_SECONDS * 1000) && !c->sending)
            post(c, IBV_WR_RDMA_WRITE, NULL, 0, 0);
        if (both[1].revents)
            return false;
        struct ibv_cq *cq;
        void *context;
        if (both[0].revents && !ibv_get_cq_event(c->channel, &cq, &context))
            ibv_ack_cq_events(cq, 1);
    }
    return true;
}

static struct rdma_conn_param terms(const struct connection *c, struct offer *own)
{
    *own = (struct offer){(uintptr_t)c->memory, c->mr->rkey};
    return (struct rdma_conn_param){own, sizeof *own, .responder_resources = 4, .initiator_depth = 4,
                                    .retry_count = 7, .rnr_retry_count = 7};
}

/* Sends each message back. It takes turns at two buffers, since iWARP waits for no receive. */
static void *echo(void *argument)
{
    struct connection *c = argument;
    struct offer own;
    struct rdma_conn_param param = terms(c, &own);
    uint8_t *buffers[] = {c->memory->message, c->memory->copy};
    if (c->id->qp)
        expect_message(c, buffers[0]);
    if (c->id->qp && !rdma_accept(c->id, &param) && happens(c->events, RDMA_CM_EVENT_ESTABLISHED, NULL))
        for (unsigned turn = 0; settle(c); turn ^= 1) {
            expect_message(c, buffers[!turn]);
            post(c, IBV_WR_SEND, buffers[turn], c->received_length, 0);
        }
    dismantle(c);
    return NULL;
}

static void *serve(void *argument)
{
    struct rdma_cm_id *listener = argument;
    for (struct rdma_cm_event *event;;) {
        CHECK(!rdma_get_cm_event(listener->channel, &event));
        CHECK(event->event == RDMA_CM_EVENT_CONNECT_REQUEST);
        struct rdma_cm_id *id = event->id;
        struct offer peer;
        memcpy(&peer, event->param.conn.private_data, sizeof peer);
        struct rdma_event_channel *events = rdma_create_event_channel();
        CHECK(events && !rdma_ack_cm_event(event) && !rdma_migrate_id(id, events));
        struct connection *c = equip(id, events);
        c->peer = peer;
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, echo, c) && !pthread_detach(thread));
    }
    return NULL;
}

static bool do_round(struct connection *c, uint64_t round)
{
    struct memory *m = c->memory;
    size_t length = 1 + random() % (SIZE >> random() % 16), at = random() % (SIZE - length + 1);
    uint32_t state = random();
    for (size_t i = 0; i < length; i++)
        m->data[i] = (state = state * 1664525 + 1013904223) >> 24;
    expect_message(c, m->message);
    post(c, IBV_WR_RDMA_WRITE, m->data, length, offsetof(struct memory, data) + at);
    post(c, IBV_WR_RDMA_READ, m->copy, length, offsetof(struct memory, data) + at);
    post(c, IBV_WR_ATOMIC_FETCH_AND_ADD, &m->count, sizeof m->count, offsetof(struct memory, count));
    post(c, IBV_WR_SEND, m->data, length, 0);
    if (!settle(c))
        return false;
    CHECK(m->count == round && !memcmp(m->copy, m->data, length));
    CHECK(c->received_length == length && !memcmp(m->message, m->data, length));
    return true;
}

static void visit(struct rdma_addrinfo *peer)
{
    struct rdma_event_channel *events = rdma_create_event_channel();
    struct rdma_cm_id *id;
    CHECK(events && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
    if (rdma_resolve_addr(id, NULL, peer->ai_dst_addr, 1000) ||
        !happens(events, RDMA_CM_EVENT_ADDR_RESOLVED, NULL) || rdma_resolve_route(id, 1000) ||
        !happens(events, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL)) {
        CHECK(!rdma_destroy_id(id));
        rdma_destroy_event_channel(events);
        return;
    }
    struct connection *c = equip(id, events);
    CHECK(id->qp);
    struct offer own;
    struct rdma_conn_param param = terms(c, &own);
    if (!rdma_connect(id, &param) && happens(events, RDMA_CM_EVENT_ESTABLISHED, &c->peer)) {
        unsigned round = 0, rounds = random() % 64;
        for (; round < rounds && do_round(c, round); round++)
            usleep(PAUSE_MICROSECONDS);
        printf("%u %s\n", round, round == rounds ? "whole" : "broken");
    }
    dismantle(c);
}

int main(int argc, char **argv)
{
    struct rdma_addrinfo *own, *peer, hints = {.ai_port_space = RDMA_PS_TCP};
    struct rdma_cm_id *listener;
    pthread_t thread;
    setlinebuf(stdout);
    srandom(getpid());
    CHECK(argc == 5 && !rdma_getaddrinfo(argv[3], argv[4], &hints, &peer));
    hints.ai_flags = RAI_PASSIVE;
    CHECK(!rdma_getaddrinfo(argv[1], argv[2], &hints, &own));
    CHECK(!rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, own->ai_src_addr) && !rdma_listen(listener, 16));
    CHECK(!pthread_create(&thread, NULL, serve, listener));
    for (;; usleep(PAUSE_MICROSECONDS))
        visit(peer);
}
