/* Many processes, each connected to every other. */

#include "scale.h"

/* Enough to go through all of a ring. */
#define BULK MIB
#define SMALL_MESSAGES 256
#define DEPTH 32
/* The most that an idle pair may keep, and how long a busy machine may take to get there. */
#define IDLE_KIB 256
#define PATIENCE 30

static int size;
/* The number of each process's QP to each other. */
static uint32_t *numbers;
static struct ibv_qp **qps;
static struct ibv_cq *cq;
static struct ibv_mr *out, *in;

/* Every process sends `count` messages to every other, one peer after another. */
static void all_to_all(int count, uint32_t length)
{
    for (int step = 1; step < size; step++) {
        int to = (rank + step) % size, from = (rank + size - step) % size;
        for (int left = count; left > 0; left -= DEPTH) {
            int batch = left < DEPTH ? left : DEPTH;
            memset(in->addr, 0, batch * length);
            for (int i = 0; i < batch; i++)
                post_receive(qps[from], in, i * length, length);
            meet();
            for (int i = 0; i < batch; i++)
                post(qps[to], out, length, NULL);
            complete(cq, 2 * batch);
            CHECK(all_bytes_are(in->addr, batch * length, from + 1));
        }
    }
    meet();
}

static void start_team(int count)
{
    numbers = shared(count * count * sizeof *numbers);
    form_team(size = count);
    open_device();
    qps = calloc(size, sizeof *qps);
    cq = make_cq(2 * DEPTH, true);
    out = make_region(BULK, rank + 1);
    in = make_region(BULK, 0);
    meet();
}

static void connect_all(void)
{
    for (int peer = 0; peer < size; peer++) {
        if (peer != rank)
            numbers[rank * size + peer] = (qps[peer] = make_qp(cq, DEPTH))->qp_num;
    }
    meet();
    for (int peer = 0; peer < size; peer++) {
        if (peer != rank)
            connect_qp(qps[peer], numbers[peer * size + rank]);
    }
}

void empty_poll_beside_peers(int count)
{
    enum { TURNS = 21, POLLS = 200000 };
    double times[TURNS];
    struct ibv_wc wc;
    start_team(count);
    connect_all();
    all_to_all(1, 8);
    for (int turn = 0; rank == 0 && turn < TURNS; turn++) {
        double start = seconds();
        for (int i = 0; i < POLLS; i++)
            CHECK(ibv_poll_cq(cq, 1, &wc) == 0);
        times[turn] = (seconds() - start) / POLLS * 1e9;
    }
    meet();
    report("ns", median(times, TURNS));
}

void many_processes(int count)
{
    start_team(count);
    double pairs = size * (size - 1) / 2, before = team_sum(memory_kib()), start = seconds();
    connect_all();
    all_to_all(1, 8);
    report("connected_kib_each", (team_sum(memory_kib()) - before) / pairs);
    all_to_all(SMALL_MESSAGES, 8);
    all_to_all(1, BULK);
    report("us_each", (seconds() - start) / pairs * 1e6);

    double idle;
    int waited = 0;
    do {
        sleep(1);
        idle = (team_sum(memory_kib()) - before) / pairs;
    } while (idle > IDLE_KIB && ++waited < PATIENCE);
    report("idle_kib_each", idle);
    /* What was given back is there again when it is needed. */
    all_to_all(1, BULK / 8);
}
