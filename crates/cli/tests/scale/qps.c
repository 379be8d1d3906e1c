/* Many QPs between two processes; an event loop; many threads; and a process with nothing to do. */

#include "scale.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <time.h>

#define DEPTH 4
#define BULK (64 * KIB)

/* Forms a team of two, with room for `count` cards from each. */
static void form_pair(int count, struct card **ours, struct card **theirs)
{
    struct card *cards = shared(2 * count * sizeof *cards);
    form_team(2);
    *ours = cards + rank * count;
    *theirs = cards + !rank * count;
    open_device();
}

/* Connects QPs `from` up to `to`, and has each carry a Send both ways. */
static void connect_range(struct ibv_qp **qps, int from, int to, struct ibv_cq *cq,
                          struct ibv_mr *mr, struct card *ours, struct card *theirs)
{
    for (int i = from; i < to; i++)
        ours[i] = card_of(qps[i] = make_qp(cq, DEPTH), mr);
    meet();
    for (int i = from; i < to; i++) {
        connect_qp(qps[i], theirs[i].qpn);
        post_receive(qps[i], mr, 8 * (i + 1), 8);
    }
    meet();
    for (int i = from; i < to; i += 64) {
        int batch = to - i < 64 ? to - i : 64;
        for (int j = 0; j < batch; j++)
            post(qps[i + j], mr, 8, NULL);
        complete(cq, 2 * batch);
    }
    CHECK(all_bytes_are((char *)mr->addr + 8 * (from + 1), 8 * (to - from), 'a' + !rank));
    meet();
}

/* The median time of one way, in microseconds, over a twentieth of a second. */
static double latency(struct ibv_qp *qp, struct ibv_mr *mr)
{
    enum { TRIPS = 50, MOST = 1000 };
    double times[MOST], begun = seconds();
    int count = 0;
    do {
        post_receive(qp, mr, 8, 8);
        meet();
        double start = seconds();
        for (int trip = 1; trip <= TRIPS; trip++) {
            if (trip < TRIPS)
                post_receive(qp, mr, 8, 8);
            if (rank == 1)
                complete(qp->recv_cq, trip == 1 ? 1 : 2);
            post(qp, mr, 8, NULL);
            if (rank == 0)
                complete(qp->recv_cq, 2);
        }
        times[count++] = (seconds() - start) / (2 * TRIPS) * 1e6;
        complete(qp->recv_cq, rank);
    } while (!team_sum(count == MOST || seconds() - begun > 0.05));
    return median(times, count);
}

void many_qps(int count)
{
    struct card *ours, *theirs;
    struct ibv_qp *qps[count];
    form_pair(count, &ours, &theirs);
    pin(rank);
    struct ibv_cq *cq = make_cq(512, false);
    struct ibv_mr *mr = make_region(8 * (count + 1), 'a' + rank);
    connect_range(qps, 0, 1, cq, mr, ours, theirs);
    double alone = latency(qps[0], mr), memory = memory_kib();
    int descriptors = count_own("fd"), threads = count_own("task");

    double start = seconds();
    connect_range(qps, 1, count, cq, mr, ours, theirs);
    report("us_each", (seconds() - start) / (count - 1) * 1e6);
    report("crowded_us", latency(qps[0], mr));
    report("alone_us", alone);
    report("kib_each", team_sum(memory_kib() - memory) / (2 * (count - 1)));
    report("more_descriptors", team_sum(count_own("fd") - descriptors));
    report("more_threads", team_sum(count_own("task") - threads));
}

/* An event loop that runs until a receive has completed. The CQ is armed before and after. */
static void receive_by_epoll(int epoll, struct ibv_cq *cq)
{
    for (bool has_received = false; !has_received;) {
        struct epoll_event event;
        struct ibv_wc wc;
        void *unused;
        CHECK(epoll_wait(epoll, &event, 1, -1) == 1);
        CHECK(!ibv_get_cq_event(cq->channel, &cq, &unused));
        ibv_ack_cq_events(cq, 1);
        CHECK(!ibv_req_notify_cq(cq, 0));
        while (ibv_poll_cq(cq, 1, &wc) == 1) {
            CHECK(wc.status == IBV_WC_SUCCESS);
            has_received |= wc.opcode == IBV_WC_RECV;
        }
    }
}

void asleep_in_epoll(int milliseconds)
{
    enum { MOST = 100000 };
    static double times[MOST];
    struct card *ours, *theirs;
    struct ibv_qp *qp;
    form_pair(1, &ours, &theirs);
    pin(rank);
    struct ibv_cq *cq = make_cq(2 * DEPTH, true);
    struct ibv_mr *mr = make_region(16, 'a' + rank);
    connect_range(&qp, 0, 1, cq, mr, ours, theirs);
    int epoll = epoll_create1(0), fd = cq->channel->fd, count = 0;
    CHECK(!fcntl(fd, F_SETFL, O_NONBLOCK) && !ibv_req_notify_cq(cq, 0));
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
    post_receive(qp, mr, 8, 8);
    meet();
    /* Each message says whether it is the last. */
    bool *is_last = mr->addr, *was_last = is_last + 8;
    double begun = seconds();
    do {
        double start = seconds();
        post_receive(qp, mr, 8, 8);
        if (rank == 1)
            receive_by_epoll(epoll, cq);
        *is_last = rank ? *was_last : count == MOST - 1 || start - begun > milliseconds / 1e3;
        post(qp, mr, 8, NULL);
        if (rank == 0)
            receive_by_epoll(epoll, cq);
        times[count++] = (seconds() - start) / 2 * 1e6;
    } while (!*is_last);
    meet();
    report("us", median(times, count));
}

struct writer {
    pthread_t thread;
    int number;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct card target;
    double mib_s;
};

static void *write_for_a_while(void *argument)
{
    struct writer *w = argument;
    long writes = 0;
    pin(w->number);
    double start = seconds();
    do {
        for (int i = 0; i < DEPTH; i++)
            post(w->qp, w->mr, BULK, &w->target);
        complete(w->qp->send_cq, DEPTH);
        writes += DEPTH;
    } while (seconds() - start < 0.005);
    w->mib_s = (double)writes * BULK / MIB / (seconds() - start);
    return NULL;
}

static double write_with(struct writer *writers, int count)
{
    double sum = 0;
    for (int i = 0; i < count; i++)
        CHECK(!pthread_create(&writers[i].thread, NULL, write_for_a_while, &writers[i]));
    for (int i = 0; i < count; i++) {
        CHECK(!pthread_join(writers[i].thread, NULL));
        sum += writers[i].mib_s;
    }
    return sum;
}

void many_threads(int count)
{
    enum { TURNS = 41 };
    struct card *ours, *theirs;
    struct writer writers[count];
    double alone[TURNS], gains[TURNS];
    form_pair(count, &ours, &theirs);
    for (int i = 0; i < count; i++) {
        /* The kernel locks a page table to find a page, so the regions do not share one. */
        struct ibv_mr *mr = make_region(4 * MIB, rank ? 0 : 'a' + i);
        writers[i] = (struct writer){.number = i, .mr = mr};
        ours[i] = card_of(writers[i].qp = make_qp(make_cq(DEPTH, false), DEPTH), mr);
    }
    meet();
    for (int i = 0; i < count; i++)
        connect_qp(writers[i].qp, (writers[i].target = theirs[i]).qpn);
    meet();
    for (int turn = 0; rank == 0 && turn < TURNS; turn++) {
        alone[turn] = write_with(writers, 1);
        gains[turn] = write_with(writers, count) / alone[turn];
    }
    meet();
    for (int i = 0; i < count; i++)
        CHECK(all_bytes_are(writers[i].mr->addr, BULK, 'a' + i));
    if (rank == 0) {
        report("alone_mib_s", median(alone, TURNS));
        report("together_mib_s", median(alone, TURNS) * median(gains, TURNS));
    }
}

static double processor_seconds(void)
{
    struct timespec used;
    CHECK(!clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used));
    return used.tv_sec + used.tv_nsec / 1e9;
}

/* The time counts from the last message, so it includes the timers that run out afterwards. */
void idle_process(int milliseconds)
{
    enum { QPS = 16 };
    struct card *ours, *theirs;
    struct ibv_qp *qps[QPS];
    form_pair(QPS, &ours, &theirs);
    connect_range(qps, 0, QPS, make_cq(2 * QPS, false), make_region(BULK, 'a' + rank), ours,
                  theirs);
    double start = seconds(), used = processor_seconds();
    usleep(milliseconds * 1000);
    report("cpu_percent", team_sum((processor_seconds() - used) / (seconds() - start)) / 2 * 100);
}
