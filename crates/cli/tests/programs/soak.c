/*
 * One process of scripts/soak. It serves every connection that comes, and connects to its peer
 * again and again, each time with new QPs, to move checked data by Write, Read, Send, atomics and
 * datagrams. Now and then it forks, or gives up registered memory that the peer is using.
 *
 * usage: soak SEED ADDRESS PORT PEER_ADDRESS PEER_PORT [UID]
 *
 * With a UID it becomes that user at some point. A connection may fail at any time. Wrong data, or
 * a wait that never ends, ends the program. For each attempt to connect it prints the rounds done,
 * and "whole", "broken" or "refused".
 */
#include "check.h"

#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    SIZE = 1 << 20,
    /* A stream has up to so many Writes, and as many Reads. */
    STREAM = 128,
    DATAGRAMS = 96,
    DATAGRAM_SIZE = 512,
    GRH_SIZE = 40,
    QKEY = 7,
    /* A requester takes its share of a large copy only while it polls. */
    SPINS = 300,
    PROBE_SECONDS = 2,
    /* Linux's CM takes 77 s to give up on a silent peer, and ours follows it. */
    HANG_SECONDS = 150,
    PAUSE_MICROSECONDS = 20000,
    /* In this time an idle QP gives its ring back. */
    IDLE_MICROSECONDS = 600000,
    MAX_THREADS = 256,
};

struct memory {
    uint8_t data[SIZE], copy[SIZE], message[SIZE];
    uint8_t datagrams[DATAGRAMS][GRH_SIZE + DATAGRAM_SIZE];
    uint64_t count;
};

struct offer {
    uint64_t address;
    uint32_t rkey, datagram_qpn;
};

/* What a server has done to the pages of `data`, which stay registered. */
enum pages { KEPT, UNMAPPED, REPLACED, DISCARDED, PROTECTED };

struct connection {
    struct rdma_cm_id *id;
    struct rdma_event_channel *events;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq, *datagram_cq;
    /* There is none on iWARP. */
    struct ibv_qp *datagram_qp;
    struct ibv_ah *ah;
    struct ibv_mr *mr;
    struct memory *memory;
    enum pages pages;
    struct offer peer;
    unsigned sending, received_length;
    bool receiving;
};

/* For each thread that is watched, 1 and the seconds since it last got on. */
static atomic_uint ages[MAX_THREADS];
static _Thread_local atomic_uint *own_age;

static void watch_this_thread(void)
{
    for (own_age = ages; !atomic_compare_exchange_strong(own_age, &(unsigned){0}, 1);)
        CHECK(++own_age < ages + MAX_THREADS);
}

static void note_progress(void) { *own_age = 1; }

/* It counts its own sleeps, since a clock would also count a pause of the whole machine. */
static void *watch_for_hangs(void *unused)
{
    for (;; sleep(1))
        for (atomic_uint *age = ages; age < ages + MAX_THREADS; age++) {
            unsigned seconds = *age;
            CHECK(seconds < HANG_SECONDS);
            if (seconds)
                atomic_compare_exchange_strong(age, &seconds, seconds + 1);
        }
    return unused;
}

static void start_thread(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, argument) && !pthread_detach(thread));
}

static bool one_in(unsigned count) { return random() % count == 0; }

static void fill(uint8_t *bytes, size_t length, uint64_t state)
{
    for (size_t at = 0; at < length; at += sizeof state) {
        memcpy(bytes + at, &state, length - at < sizeof state ? length - at : sizeof state);
        state = state * 6364136223846793005 + 1442695040888963407;
    }
}

static void add_datagram_qp(struct connection *c)
{
    CHECK((c->datagram_cq = ibv_create_cq(c->id->verbs, DATAGRAMS, NULL, NULL, 0)));
    struct ibv_qp_init_attr init = {.send_cq = c->cq, .recv_cq = c->datagram_cq, .qp_type = IBV_QPT_UD,
                                    .cap = {DATAGRAMS, DATAGRAMS, 1, 1, 0}, .sq_sig_all = 1};
    CHECK((c->datagram_qp = ibv_create_qp(c->id->pd, &init)));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = c->id->port_num, .qkey = QKEY};
    CHECK(!ibv_modify_qp(c->datagram_qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(c->datagram_qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(c->datagram_qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

/* It has no QP if the peer has withdrawn its request meanwhile. */
static struct connection *equip(struct rdma_cm_id *id, struct rdma_event_channel *events)
{
    struct connection *c = calloc(1, sizeof *c);
    CHECK(c && (c->channel = ibv_create_comp_channel(id->verbs)));
    CHECK((c->cq = ibv_create_cq(id->verbs, 4 * STREAM, NULL, c->channel, 0)));
    struct ibv_qp_init_attr attr = {.send_cq = c->cq, .recv_cq = c->cq, .cap = {2 * STREAM + 4, 1, 1, 1, 0},
                                    .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    CHECK(!rdma_create_qp(id, NULL, &attr) || errno == EINVAL);
    /* An access after the end then faults, and a leak of ours is not hidden in the heap. */
    c->memory = mmap(NULL, sizeof *c->memory, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC;
    CHECK((c->mr = ibv_reg_mr(id->pd, c->memory, sizeof *c->memory, access)));
    c->id = id, c->events = events;
    if (id->verbs->device->transport_type == IBV_TRANSPORT_IB)
        add_datagram_qp(c);
    return c;
}

/* The peer goes on writing and reading the pages that were registered. */
static void give_up_data(struct connection *c)
{
    void *data = c->memory->data;
    c->pages = UNMAPPED + random() % 4;
    if (c->pages == UNMAPPED)
        CHECK(!munmap(data, SIZE));
    else if (c->pages == REPLACED)
        CHECK(mmap(data, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == data);
    else if (c->pages == DISCARDED)
        CHECK(!madvise(data, SIZE, MADV_DONTNEED));
    else
        CHECK(!mprotect(data, SIZE, PROT_NONE));
}

static void dismantle(struct connection *c)
{
    rdma_disconnect(c->id);
    if (c->id->qp)
        rdma_destroy_qp(c->id);
    if (c->datagram_qp)
        CHECK(!ibv_destroy_qp(c->datagram_qp) && !ibv_destroy_cq(c->datagram_cq));
    CHECK(!c->ah || !ibv_destroy_ah(c->ah));
    CHECK(!ibv_dereg_mr(c->mr) && !ibv_destroy_cq(c->cq) && !ibv_destroy_comp_channel(c->channel));
    CHECK(!rdma_destroy_id(c->id));
    uint8_t *data = c->memory->data;
    /* The peer has never reached the pages that took the place of the registered ones. */
    if (c->pages == REPLACED || c->pages == DISCARDED)
        CHECK(!data[0] && !memcmp(data, data + 1, SIZE - 1));
    size_t gone = c->pages == UNMAPPED ? SIZE : 0;
    CHECK(!munmap(data + gone, sizeof *c->memory - gone));
    rdma_destroy_event_channel(c->events);
    free(c);
}

/* Whether the next event is of this type. `offer` takes its private data. */
static bool happens(struct rdma_event_channel *events, enum rdma_cm_event_type type, struct offer *offer)
{
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(events, &event));
    note_progress();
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
static bool settle(struct connection *c, unsigned spins)
{
    while (c->sending || c->receiving) {
        struct ibv_wc wc;
        CHECK(spins || !ibv_req_notify_cq(c->cq, 0));
        if (ibv_poll_cq(c->cq, 1, &wc) == 1) {
            if (wc.status != IBV_WC_SUCCESS)
                return false;
            if (wc.opcode & IBV_WC_RECV)
                c->receiving = false, c->received_length = wc.byte_len;
            else
                c->sending--;
            continue;
        }
        if (spins) {
            spins--;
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
    note_progress();
    return true;
}

/* Each datagram follows from its first word. With a port that is down there is no address handle. */
static void send_datagrams(struct connection *c)
{
    struct ibv_qp_attr attr;
    CHECK(!ibv_query_qp(c->id->qp, &attr, IBV_QP_AV, &(struct ibv_qp_init_attr){0}));
    if (!c->ah && !(c->ah = ibv_create_ah(c->id->pd, &attr.ah_attr)))
        return;
    for (unsigned i = 0; i < DATAGRAMS; i++, c->sending++) {
        struct ibv_sge sge = {(uintptr_t)c->memory->datagrams[i], 8 + random() % (DATAGRAM_SIZE - 7), c->mr->lkey};
        struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
                                       .wr.ud = {c->ah, c->peer.datagram_qpn, QKEY}};
        fill(c->memory->datagrams[i], sge.length, random());
        CHECK(!ibv_post_send(c->datagram_qp, &wr, &bad));
    }
}

static void expect_datagram(struct connection *c, uint64_t index)
{
    struct ibv_sge sge = {(uintptr_t)c->memory->datagrams[index], GRH_SIZE + DATAGRAM_SIZE, c->mr->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = index, .sg_list = &sge, .num_sge = 1};
    CHECK(!ibv_post_recv(c->datagram_qp, &wr, &bad));
}

/* Any of them may be lost, and none may be wrong. */
static void check_datagrams(struct connection *c)
{
    for (struct ibv_wc wc; ibv_poll_cq(c->datagram_cq, 1, &wc) == 1; expect_datagram(c, wc.wr_id)) {
        uint8_t expected[DATAGRAM_SIZE], *got = c->memory->datagrams[wc.wr_id] + GRH_SIZE;
        uint64_t first;
        CHECK(wc.status == IBV_WC_SUCCESS);
        memcpy(&first, got, sizeof first);
        fill(expected, wc.byte_len - GRH_SIZE, first);
        CHECK(!memcmp(got, expected, wc.byte_len - GRH_SIZE));
    }
}

static struct rdma_conn_param terms(const struct connection *c, struct offer *own)
{
    *own = (struct offer){(uintptr_t)c->memory, c->mr->rkey, c->datagram_qp ? c->datagram_qp->qp_num : 0};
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
    watch_this_thread();
    if (c->id->qp)
        expect_message(c, buffers[0]);
    for (unsigned i = 0; c->datagram_qp && i < DATAGRAMS; i++)
        expect_datagram(c, i);
    if (c->id->qp && !rdma_accept(c->id, &param) && happens(c->events, RDMA_CM_EVENT_ESTABLISHED, NULL))
        for (unsigned turn = 0; settle(c, 0); turn ^= 1) {
            expect_message(c, buffers[!turn]);
            post(c, IBV_WR_SEND, buffers[turn], c->received_length, 0);
            if (c->pages == KEPT && one_in(100))
                give_up_data(c);
            if (c->datagram_qp)
                check_datagrams(c);
        }
    dismantle(c);
    *own_age = 0;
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
        start_thread(echo, c);
    }
    return NULL;
}

/* The child overwrites its copy of the buffers that requests are using, and opens the device afresh. */
static void run_child(struct memory *m)
{
    int status;
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        memset(m->data, 0xee, SIZE / 8);
        memset(m->copy, 0xee, SIZE / 8);
        struct ibv_device **devices = ibv_get_device_list(NULL);
        struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
        _exit(!context || ibv_close_device(context));
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

/* Writes data and reads it back, at once or in a stream of pieces, and then has some of it echoed. */
static bool do_round(struct connection *c, uint64_t round)
{
    struct memory *m = c->memory;
    bool is_stream = one_in(4);
    size_t length = 1 + random() % (SIZE >> (is_stream ? random() % 8 : random() % 20));
    size_t piece = is_stream ? length / (STREAM >> random() % 4) + 1 : length;
    /* Only data that is aligned alike at both ends is copied straight between two processes. */
    size_t at = random() % (SIZE - length + 1) & (one_in(4) ? ~0 : ~7);
    size_t echoed = one_in(4) ? length : 1 + random() % piece;
    fill(m->data, length, random());
    expect_message(c, m->message);
    for (size_t done = 0; done < length; done += piece)
        post(c, IBV_WR_RDMA_WRITE, m->data + done, piece < length - done ? piece : length - done, at + done);
    post(c, IBV_WR_SEND, m->data, echoed, 0);
    for (size_t done = 0; done < length; done += piece)
        post(c, IBV_WR_RDMA_READ, m->copy + done, piece < length - done ? piece : length - done, at + done);
    post(c, IBV_WR_ATOMIC_FETCH_AND_ADD, &m->count, sizeof m->count, offsetof(struct memory, count));
    if (c->datagram_qp && one_in(8))
        send_datagrams(c);
    if (one_in(100))
        run_child(m);
    if (!settle(c, is_stream ? SPINS : 0))
        return false;
    CHECK(m->count == round && !memcmp(m->copy, m->data, length));
    CHECK(c->received_length == echoed && !memcmp(m->message, m->data, echoed));
    return true;
}

static void use(struct connection *c, const char *uid)
{
    unsigned round = 0, rounds = random() % 48;
    for (; round < rounds && do_round(c, round); round++) {
        if (uid && !getuid() && one_in(300))
            CHECK(!setuid(atoi(uid)) && !prctl(PR_SET_PDEATHSIG, SIGKILL));
        /* Rounds that follow each other closely earn a QP its ring. */
        if (one_in(2))
            usleep(one_in(100) ? IDLE_MICROSECONDS : 2 * PAUSE_MICROSECONDS);
    }
    printf("%u %s\n", round, round == rounds ? "whole" : "broken");
}

static void visit(struct rdma_addrinfo *peer, const char *uid)
{
    struct rdma_event_channel *events = rdma_create_event_channel();
    struct rdma_cm_id *id;
    CHECK(events && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
    if (rdma_resolve_addr(id, NULL, peer->ai_dst_addr, 1000) ||
        !happens(events, RDMA_CM_EVENT_ADDR_RESOLVED, NULL) || rdma_resolve_route(id, 1000) ||
        !happens(events, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL)) {
        puts("0 refused");
        CHECK(!rdma_destroy_id(id));
        rdma_destroy_event_channel(events);
        return;
    }
    struct connection *c = equip(id, events);
    CHECK(id->qp);
    struct offer own;
    struct rdma_conn_param param = terms(c, &own);
    if (!rdma_connect(id, &param) && happens(events, RDMA_CM_EVENT_ESTABLISHED, &c->peer))
        use(c, uid);
    else
        puts("0 refused");
    dismantle(c);
}

int main(int argc, char **argv)
{
    struct rdma_addrinfo *own, *peer, hints = {.ai_port_space = RDMA_PS_TCP};
    struct rdma_cm_id *listener;
    setlinebuf(stdout);
    CHECK((argc == 6 || argc == 7) && !rdma_getaddrinfo(argv[4], argv[5], &hints, &peer));
    srandom(strtoul(argv[1], NULL, 10));
    watch_this_thread();
    start_thread(watch_for_hangs, NULL);
    hints.ai_flags = RAI_PASSIVE;
    CHECK(!rdma_getaddrinfo(argv[2], argv[3], &hints, &own));
    CHECK(!rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    /* A child of the process that was killed before us may not have ended yet. */
    for (; rdma_bind_addr(listener, own->ai_src_addr); usleep(PAUSE_MICROSECONDS))
        CHECK(errno == EADDRINUSE || errno == EADDRNOTAVAIL);
    CHECK(!rdma_listen(listener, 16));
    start_thread(serve, listener);
    for (;; usleep(PAUSE_MICROSECONDS)) {
        note_progress();
        visit(peer, argv[6]);
    }
}
