/* The order of execution and of placement; atomics; many requests, QPs and threads at once. */
#include "suite.h"

static volatile uint64_t *word(const struct end *e, size_t index)
{
    return (uint64_t *)e->buf + index;
}

/* Large enough for a device to move it by another route than a small message. */
#define LARGE (256 * KIB)

CASE(a_receive_implies_earlier_writes, ANY)
{
    struct end *e = pair(.size = LARGE);
    REPEAT(round, 10) {
        if (client)
            fill(e->buf, LARGE, round);
        else
            post_receive(e, round, 0, 0);
        barrier();
        if (client) {
            post(e, IBV_WR_RDMA_WRITE, .length = LARGE, .unsignalled = true);
            perform(e, IBV_WR_SEND);
        } else {
            received(e, round);
            FILLED(e->buf, LARGE, round);
        }
    }
}

CASE(later_writes_win_and_a_read_sees_them, ANY)
{
    struct end *e = pair(.size = 3 * LARGE);
    REPEAT(round, client ? 10 : 0) {
        fill(e->buf, LARGE, round);
        fill(e->buf + LARGE, 16, 99);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .at = LARGE, .to = 500, .length = 16);
        post(e, IBV_WR_RDMA_WRITE, .id = 2, .length = LARGE);
        post(e, IBV_WR_RDMA_WRITE, .id = 3, .at = LARGE, .to = LARGE - 16, .length = 16);
        post(e, IBV_WR_RDMA_READ, .id = 4, .at = 2 * LARGE, .length = LARGE);
        REPEAT(i, 4)
            sent(e, 1 + i);
        FILLED(e->buf + 2 * LARGE, LARGE - 16, round);
        FILLED(e->buf + 3 * LARGE - 16, 16, 99);
    }
}

CASE(a_write_does_not_overtake_a_waiting_send, RNR)
{
    struct end *e = pair(.size = LARGE);
    if (client) {
        fill(e->buf, LARGE, 1);
        post(e, IBV_WR_SEND, .id = 1);
        post(e, IBV_WR_RDMA_WRITE, .id = 2, .length = LARGE);
        stays_empty(e->send_cq);
    }
    barrier();
    if (server) {
        PRISTINE(e->buf, LARGE);
        post_receive(e, 1, 0, 0);
    } else {
        sent(e, 1);
        sent(e, 2);
    }
    barrier();
    FILLED(e->buf, LARGE, 1);
}

CASE(a_fence_waits_for_reads, ANY)
{
    struct end *e = pair(.size = 2 * LARGE);
    if (server)
        fill(e->buf, LARGE, 1);
    barrier();
    if (client) { /* the Write's source is the Read's sink */
        post(e, IBV_WR_RDMA_READ, .length = LARGE, .unsignalled = true);
        perform(e, IBV_WR_RDMA_WRITE, .to = LARGE, .length = LARGE, .flags = IBV_SEND_FENCE);
        perform(e, IBV_WR_RDMA_READ, .length = 1);
    }
    barrier();
    if (server)
        FILLED(e->buf + LARGE, LARGE, 1);
}

/* The server takes no part: it only watches its memory, as ib_write_lat does. */
CASE(the_last_word_is_stored_last, EXACT)
{
    static const size_t sizes[] = {8, 64, 1000, 4 * KIB, 20000, LARGE};
    struct end *e = pair(.size = LARGE);
    REPEAT(round, 20 * COUNT(sizes)) {
        const size_t words = sizes[round % COUNT(sizes)] / 8;
        const uint64_t value = 0x0101010101010101 * round;
        doing("round %u, %zu words", round, words);
        if (client)
            memset(e->buf, round, words * 8);
        barrier();
        if (client) {
            perform(e, IBV_WR_RDMA_WRITE, .length = words * 8);
            continue;
        }
        UNTIL(*word(e, words - 1) == value);
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        for (size_t i = words; i--;)
            EQ(*word(e, i), value);
    }
}

CASE(no_aligned_word_is_torn, EXACT)
{
    /* An odd start and an odd gather list put packet and entry boundaries inside words. */
    const size_t length = 16 * KIB;
    struct end *e = pair();
    if (client) {
        REPEAT(round, 500) {
            memset(e->buf, round, length);
            struct ibv_sge list[] = {span(e, 0, 1001), span(e, 1001, length - 1001)};
            perform(e, IBV_WR_RDMA_WRITE, .list = list, .entries = 2, .to = round % 2 * 3);
        }
        return;
    }
    while (!peer_waits()) {
        for (size_t i = 1; i < length / 8; i++) {
            uint64_t value = *word(e, i);
            EQ(value, 0x0101010101010101 * (value & 0xFF));
        }
    }
}

/* The client rewrites a word as soon as the server has cleared it: a second store would show. */
CASE(the_last_word_is_stored_once, EXACT)
{
    struct end *e = pair(.size = LARGE);
    REPEAT(round, 60) {
        const size_t words = (round % 2 ? LARGE : 100 * 8) / 8;
        *word(e, words - 1) = client;
        barrier();
        if (client) {
            perform(e, IBV_WR_RDMA_WRITE, .length = words * 8);
        } else {
            UNTIL(*word(e, words - 1));
            *word(e, words - 1) = 0;
        }
        barrier();
        EQ(*word(e, words - 1), client);
    }
}

CASE(atomics_return_the_old_value, ATOMIC)
{
    const uint64_t first = 0x0102030405060708, second = 0xF1F2F3F4F5F6F7F8;
    struct end *e = pair();
    *word(e, 1) = first;
    barrier();
    if (client) {
        struct ibv_wc wc = perform(e, IBV_WR_ATOMIC_CMP_AND_SWP, .to = 8, .length = 8,
                                   .compare_add = first + 1, .swap = 5);
        CHECK(wc.opcode == IBV_WC_COMP_SWAP && wc.byte_len == 8);
        EQ(*word(e, 0), first);
        perform(e, IBV_WR_ATOMIC_CMP_AND_SWP, .to = 8, .length = 8, .compare_add = first,
                .swap = second);
        EQ(*word(e, 0), first);
        wc = perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .to = 8, .length = 8, .compare_add = second);
        CHECK(wc.opcode == IBV_WC_FETCH_ADD && wc.byte_len == 8);
        EQ(*word(e, 0), second);
    }
    barrier();
    if (server)
        EQ(*word(e, 1), second + second); /* which wraps */
    PRISTINE(e->buf + 16, 8);
}

CASE(atomics_from_two_qps_each_happen_once, ATOMIC)
{
    enum { BATCH = 16, ROUNDS = 30 };
    struct end *a = pair(), *b = pair(.beside = a);
    bool seen[BATCH * ROUNDS] = {0};
    *word(a, 0) = 0;
    barrier();
    REPEAT(round, client ? ROUNDS : 0) {
        REPEAT(i, BATCH)
            post(i % 2 ? a : b, IBV_WR_ATOMIC_FETCH_AND_ADD, .at = 8 * i, .length = 8,
                 .compare_add = 1);
        REPEAT(i, BATCH)
            sent(a, 0);
        REPEAT(i, BATCH) {
            CHECK(*word(a, i) < COUNT(seen) && !seen[*word(a, i)]);
            seen[*word(a, i)] = true;
        }
    }
    barrier();
    if (server)
        EQ(*word(a, 0), COUNT(seen));
}

static void read_many(struct end *e, unsigned count)
{
    if (server)
        fill(e->buf, count * 1500, 1);
    barrier();
    REPEAT(i, client ? count : 0)
        post(e, IBV_WR_RDMA_READ, .id = i, .at = i * 1500, .to = i * 1500, .length = 1500);
    REPEAT(i, client ? count : 0)
        sent(e, i);
    FILLED(e->buf, count * 1500, 1);
}

CASE(all_agreed_reads_may_be_outstanding, ANY) { read_many(pair(), 16); }
CASE(reads_beyond_the_depth_wait, MANUAL) { read_many(pair(.reads_out = 1, .reads_in = 1), 20); }

/* Both sides send `count` verified messages of many sizes, keeping their queues full. */
static void stream(struct end *e, unsigned count)
{
    enum { SLOTS = 16, SLOT = 16 * KIB };
#define SIZE_OF(message) ((message)*2654435761u % ((message) % 8 ? 300 : SLOT))
    REPEAT(i, count + SLOTS / 2) {
        if (i >= SLOTS / 2) {
            unsigned done = i - SLOTS / 2;
            uint8_t *slot = e->buf + (SLOTS + done % SLOTS) * SLOT;
            sent(e, done);
            EQ(received(e, done).byte_len, SIZE_OF(done));
            FILLED(slot, SIZE_OF(done), done);
            post_receive(e, done + SLOTS, slot - e->buf, SLOT);
        }
        if (i < count) {
            fill(e->buf + i % SLOTS * SLOT, SIZE_OF(i), i);
            post(e, IBV_WR_SEND, .id = i, .at = i % SLOTS * SLOT, .length = SIZE_OF(i));
        }
    }
}

static struct end *streaming_pair(void)
{
    struct end *e = pair(.size = 512 * KIB, .timeout = 14);
    REPEAT(i, 16)
        post_receive(e, i, (16 + i) * 16 * KIB, 16 * KIB);
    barrier();
    return e;
}

CASE(streams_in_both_directions, ANY) { stream(streaming_pair(), 1000); }

static void *stream_in_thread(void *e)
{
    stream(e, 300);
    return NULL;
}

CASE(threads_stream_on_their_own_qps, ANY)
{
    struct end *ends[] = {streaming_pair(), streaming_pair(), streaming_pair()};
    pthread_t threads[COUNT(ends)];
    REPEAT(i, COUNT(ends))
        OK(pthread_create(&threads[i], NULL, stream_in_thread, ends[i]));
    EACH(thread, threads)
        OK(pthread_join(*thread, NULL));
}

enum { ADDS_PER_THREAD = 200 };

static void *add_in_thread(void *e)
{
    REPEAT(i, ADDS_PER_THREAD) {
        post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1);
        sent((struct end *)e, 0);
    }
    return NULL;
}

CASE(threads_share_a_qp_and_a_cq, ATOMIC)
{
    struct end *e = pair();
    pthread_t threads[4];
    *word(e, 0) = 0;
    barrier();
    if (client) {
        EACH(thread, threads)
            OK(pthread_create(thread, NULL, add_in_thread, e));
        EACH(thread, threads)
            OK(pthread_join(*thread, NULL));
    }
    barrier();
    if (server)
        EQ(*word(e, 0), COUNT(threads) * ADDS_PER_THREAD);
}

CASE(many_qps_keep_their_messages_apart, ANY)
{
    struct end *ends[100];
    REPEAT(i, COUNT(ends)) {
        ends[i] = pair(.beside = i ? ends[0] : NULL);
        post_receive(ends[i], i, 8 * i, 8);
    }
    barrier();
    REPEAT(i, COUNT(ends)) {
        *word(ends[0], 1000 + i) = i;
        post(ends[i], IBV_WR_SEND, .at = 8 * (1000 + i), .length = 8);
    }
    REPEAT(i, COUNT(ends)) {
        struct ibv_wc wc = next_completion(HERE, ends[0]->recv_cq);
        OK(wc.status);
        EQ(wc.qp_num, ends[wc.wr_id]->qp->qp_num);
        EQ(*word(ends[0], wc.wr_id), wc.wr_id);
        sent(ends[0], 0);
    }
}

/* Writes, Reads and atomics overlap in flight, which is where resending is hardest. */
CASE(mixed_operations_arrive_intact, ATOMIC)
{
    enum { ROUNDS = 20, LANES = 4, LANE = 16 * KIB };
    struct end *e = pair(.size = (2 * LANES + 1) * LANE, .timeout = 13, .retry = 7);
    *word(e, 0) = 0;
    barrier();
    REPEAT(round, client ? ROUNDS : 0) {
        REPEAT(lane, LANES) {
            size_t at = (1 + lane) * LANE, length = LANE - 1001 * lane;
            fill(e->buf + at, length, round + lane);
            post(e, IBV_WR_RDMA_WRITE, .at = at, .to = at, .length = length, .unsignalled = true);
            post(e, IBV_WR_RDMA_READ, .at = at + LANES * LANE, .to = at, .length = length,
                 .unsignalled = true);
            post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = lane, .at = 8 * lane, .length = 8,
                 .compare_add = 1);
        }
        REPEAT(lane, LANES) {
            sent(e, lane);
            EQ(*word(e, lane), round * LANES + lane);
            FILLED(e->buf + (1 + LANES + lane) * LANE, LANE - 1001 * lane, round + lane);
        }
    }
    barrier();
    if (server)
        EQ(*word(e, 0), ROUNDS * LANES);
}
