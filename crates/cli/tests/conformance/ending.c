/* What a program has been given is acknowledged, however abruptly the program then ends. */
#include "suite.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define LENGTH 3000
#define LAST_WORD(e) (*(volatile uint64_t *)((e)->buf + LENGTH - 8))

static void end_abruptly(unsigned round)
{
    if (round % 3 == 1)
        execl("/bin/true", "true", NULL);
    if (round % 3 == 2)
        raise(SIGKILL);
    _exit(0);
}

/* The server runs each round in a process of its own, which `body` must end. */
static void rounds(unsigned count, void (*body)(unsigned))
{
    REPEAT(round, count) {
        doing("round %u", round);
        pid_t child = server ? fork() : 0;
        int status = 0;
        if (child)
            EQ(waitpid(child, &status, 0), child);
        else
            body(round);
        CHECK(status == 0 || status == SIGKILL);
        barrier();
        destroy_ends();
    }
}

/* Each of these is tried with each of the three ways to end. */
static const struct delivery {
    enum ibv_wr_opcode opcode;
    enum { POLLS_CQ, AWAITS_EVENT, POLLS_MEMORY } server;
    bool srq;
} deliveries[] = {
    {IBV_WR_SEND, POLLS_CQ},
    {IBV_WR_SEND, AWAITS_EVENT},
    {IBV_WR_SEND, AWAITS_EVENT, .srq = true},
    {IBV_WR_RDMA_WRITE_WITH_IMM, AWAITS_EVENT},
    {IBV_WR_RDMA_WRITE_WITH_IMM, POLLS_MEMORY},
    {IBV_WR_RDMA_WRITE, POLLS_MEMORY},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, POLLS_MEMORY},
};

static void deliver_one(unsigned round)
{
    const struct delivery *delivery = &deliveries[round / 3];
    bool is_atomic = delivery->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    if (is_atomic && !has(NAK))
        return server ? _exit(0) : (void)0;
    struct end *e = pair(.channel = true, .srq = delivery->srq);
    post_receive(e, 1, 0, LENGTH);
    if (delivery->server == AWAITS_EVENT)
        OK(ibv_req_notify_cq(e->recv_cq, 0));
    barrier();
    if (client) {
        memset(e->buf, 1, LENGTH);
        size_t at = is_atomic ? LENGTH - 8 : 0;
        perform(e, delivery->opcode, .at = at, .to = at, .length = LENGTH - at, .compare_add = 1);
        CHECK(!is_atomic || LAST_WORD(e) == UINT64_MAX);
        return;
    }
    switch (delivery->server) {
    case POLLS_CQ: received(e, 1); break;
    case AWAITS_EVENT: CHECK(readable(e->channel->fd, TIME_LIMIT * 1000)); break;
    case POLLS_MEMORY: UNTIL(LAST_WORD(e) != UINT64_MAX);
    }
    end_abruptly(round);
}

CASE(whatever_the_target_has_seen_completes, EXACT)
{
    OK(setenv("SOFTVERBS_DIRECT", "off", 1));
    rounds(3 * COUNT(deliveries), deliver_one);
}

/* The delay decides the race between the program's end and its response. */
CASE(whatever_the_target_has_seen_completes_though_no_response_has_left, EXACT | MANUAL)
{
    inject(server, "delay=1h");
    rounds(3 * COUNT(deliveries), deliver_one);
}

static void deliver_a_list(unsigned round)
{
    struct end *e = pair();
    post_receive(e, 1, 0, 0);
    barrier();
    if (server) {
        received(e, 1);
        end_abruptly(round);
    }
    REPEAT(i, 8) {
        post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = i, .at = 8 * i, .length = 8, .compare_add = 2);
        post(e, IBV_WR_RDMA_WRITE, .id = i, .to = 8, .length = 8, .unsignalled = true);
    }
    post(e, IBV_WR_SEND, .id = 8);
    REPEAT(i, 9)
        sent(e, i);
    REPEAT(i, 8)
        EQ(((uint64_t *)e->buf)[i], UINT64_MAX + 2 * i);
}

CASE(atomics_before_the_last_message_return_their_values, EXACT | MANUAL)
{
    inject(server, "delay=1h");
    rounds(3, deliver_a_list);
}

/* After this many exchanges, an ACK on the wire waits for the reply. */
static void play_ping_pong(unsigned round)
{
    struct end *e = pair();
    post_receive(e, 1, 0, 0);
    barrier();
    for (unsigned left = 150; left--;) {
        if (client)
            perform(e, IBV_WR_SEND);
        if (!left && client)
            return;
        received(e, 1);
        if (!left)
            end_abruptly(round);
        post_receive(e, 1, 0, 0);
        if (server)
            perform(e, IBV_WR_SEND);
    }
}

CASE(the_last_send_of_a_long_ping_pong_completes, EXACT) { rounds(6, play_ping_pong); }

/* Here too the ACK comes to wait for the reply, and the server's last call is long past. */
static void exchange_writes(struct end *e)
{
    volatile uint8_t *inbox = e->buf;
    for (uint8_t turn = 1; turn <= 100; turn++) {
        e->buf[8] = turn;
        if (client)
            perform(e, IBV_WR_RDMA_WRITE, .at = 8, .length = 1);
        if (turn == 100 && client)
            return;
        UNTIL(*inbox == turn);
        if (server && turn < 100)
            perform(e, IBV_WR_RDMA_WRITE, .at = 8, .length = 1);
    }
}

static void exchange_writes_and_end(unsigned round)
{
    exchange_writes(pair());
    if (server)
        end_abruptly(round);
}

CASE(the_last_write_of_a_long_ping_pong_completes, EXACT) { rounds(6, exchange_writes_and_end); }

CASE(a_write_completes_although_its_reply_never_comes, MANUAL | EXACT)
{
    exchange_writes(pair(.timeout = 0));
    barrier();
}

static void take_more_than_the_ring_can_answer(void *unused)
{
    enum { QPS = 400 };
    struct end *first = pair(.cq_size = QPS, .timeout = 0), *ends[QPS];
    REPEAT(i, QPS) {
        ends[i] = pair(.beside = first, .timeout = 0, .depth = 1);
        post_receive(ends[i], 1, 0, 0);
    }
    REPEAT(i, QPS) {
        barrier();
        /* Stopping a QP acts on all that has arrived, which leaves room for the next request. */
        client ? post(ends[i], IBV_WR_SEND, .id = 1) : OK(move_to(first, IBV_QPS_ERR));
    }
    if (client) {
        freeze();
        REPEAT(i, QPS)
            sent(first, 1);
        return;
    }
    barrier();
    REPEAT(i, QPS)
        received(first, 1);
    destroy_ends();
}

/* The delay lets the client stop before any ACK is made. */
CASE(acks_that_wait_for_a_stopped_requester_outlive_their_process, SHM)
{
    inject(server, "delay=500ms,dir=in");
    server ? in_child(take_more_than_the_ring_can_answer, NULL)
           : take_more_than_the_ring_can_answer(NULL);
    if (server)
        barrier();
}

static void refuse_one(unsigned round)
{
    struct end *e = pair(.timeout = 14, .retry = 3);
    if (client) {
        e->peer.rkey ^= 1;
        return refused(e, IBV_WR_RDMA_WRITE, .length = 8);
    }
    async_event(e, IBV_EVENT_QP_ACCESS_ERR, e->qp);
    end_abruptly(round);
}

CASE(a_refused_write_does_not_complete, EXACT | MANUAL)
{
    specified_timeouts();
    inject(server, "delay=1h");
    rounds(1, refuse_one);
}

static volatile uint64_t *lasting;

/* The client numbers its Writes, and tells the server's parent of the last that succeeded. */
static void write_until_the_target_dies(unsigned round)
{
    struct end *e = pair(.timeout = 14, .retry = 3);
    advertise(e, MADE(ibv_reg_mr(MADE(server ? e->pd : ibv_alloc_pd(device())), (void *)lasting,
                                 32 * KIB, FULL_ACCESS)));
    if (server) {
        UNTIL(lasting[4095] > 100);
        raise(SIGKILL);
    }
    for (*lasting = 0;; ++*lasting) {
        ((uint64_t *)e->buf)[4095] = *lasting + 1;
        post(e, IBV_WR_RDMA_WRITE, .length = 32 * KIB);
        if (next_completion(HERE, e->send_cq).status != IBV_WC_SUCCESS)
            return;
    }
}

CASE(memory_that_outlives_the_target_holds_every_write_that_completed, EXACT | MANUAL)
{
    specified_timeouts();
    OK(setenv("SOFTVERBS_DIRECT", "off", 1));
    REPEAT(i, 3) {
        lasting = mmap(NULL, 32 * KIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        rounds(1, write_until_the_target_dies);
        uint64_t completed = *lasting;
        client ? TELL(completed) : HEAR(completed);
        CHECK(client || lasting[4095] >= completed);
    }
}

/* It is also run with the server as a container's first process, whose end kills the keeper. */
CASE(the_last_send_of_a_ping_pong_completes, EXACT | MANUAL)
{
    specified_timeouts();
    struct end *e = pair();
    post_receive(e, 1, 0, 8);
    barrier();
    REPEAT(i, 200) {
        if (server) {
            received(e, 1);
            post_receive(e, 1, 0, 8);
        }
        if (client || i < 199)
            perform(e, IBV_WR_SEND, .at = 8, .length = 8);
        if (client && i < 199) {
            received(e, 1);
            post_receive(e, 1, 0, 8);
        }
    }
    EQ(write(STDOUT_FILENO, "passed\n", 7), 7);
    _exit(0);
}
