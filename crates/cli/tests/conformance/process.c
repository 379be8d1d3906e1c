/* The device as a guest in a process that sleeps, spins, stops, forks, unmaps and dies. */
#include "suite.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#define SIZE (256 * KIB)

/* Everything that needs no help from the target's program, ending with a Write to its flag. */
static void act_on_target(struct end *e)
{
    for (size_t length = 8; length < SIZE / 2; length *= 11) {
        fill(e->buf + 64, length, length);
        perform(e, IBV_WR_RDMA_WRITE, .at = 64, .to = 64, .length = length);
        perform(e, IBV_WR_RDMA_READ, .at = SIZE / 2, .to = 64, .length = length);
        FILLED(e->buf + SIZE / 2, length, length);
    }
    if (has(ATOMIC))
        perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .to = 8, .length = 8);
    perform(e, IBV_WR_SEND);
    e->buf[0] = 1;
    perform(e, IBV_WR_RDMA_WRITE, .length = 1);
}

/* The target has polled until a moment ago, so nothing else was looking after its queues. */
static struct end *just_polled(void)
{
    struct end *e = pair(.size = SIZE);
    works(e);
    post_receive(e, 1, 0, 0);
    barrier();
    struct ibv_wc wc;
    REPEAT(i, 1000)
        OK(ibv_poll_cq(e->send_cq, 1, &wc));
    return e;
}

CASE(a_sleeping_target_serves_requests, ANY)
{
    struct end *e = just_polled();
    if (client)
        act_on_target(e);
}

CASE(a_spinning_target_serves_requests, ANY)
{
    struct end *e = just_polled();
    if (client)
        act_on_target(e);
    for (double start = now(); *(volatile uint8_t *)e->buf != 1;)
        CHECK(now() - start < TIME_LIMIT);
}

CASE(a_sleeping_requester_finishes_its_work, ANY)
{
    struct end *e = pair(.size = 4 * MIB);
    if (server) {
        post_receive(e, 1, 0, 0);
        barrier();
        received(e, 1);
    } else {
        fill(e->buf, 4 * MIB, 1);
        barrier();
        post(e, IBV_WR_RDMA_WRITE, .length = 4 * MIB);
        post(e, IBV_WR_SEND);
    }
    barrier();
    FILLED(e->buf, 4 * MIB, 1);
}

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

static long context_switches(void)
{
    struct rusage usage;
    OK(getrusage(RUSAGE_SELF, &usage));
    return usage.ru_nvcsw;
}

CASE(an_idle_process_uses_no_cpu, EXACT)
{
    works(pair());
    /* It may take a while to settle, but then a whole stretch must pass with no activity. */
    double cpu;
    long switches;
    UNTIL((cpu = cpu_seconds(), switches = context_switches(), sleep_ms(300),
           cpu_seconds() - cpu < 0.01 && context_switches() - switches <= 2));
}

/* The client's work waits for a server that is stopped for `ms`, far beyond the QP's time-out. */
static void check_survives_stop(unsigned ms)
{
    struct end *e = pair(.size = SIZE, .timeout = 10, .retry = 1);
    works(e);
    if (server) {
        post_receive(e, 1, 0, SIZE);
        freeze();
        received(e, 1);
    } else {
        fill(e->buf, SIZE, 1);
        barrier();
        post(e, IBV_WR_SEND, .id = 1, .length = SIZE);
        post(e, IBV_WR_RDMA_READ, .id = 2, .length = 8);
        sleep_ms(ms);
        barrier();
        sent(e, 1);
        sent(e, 2);
    }
    FILLED(e->buf, SIZE, 1);
    works(e);
}

CASE(a_briefly_stopped_peer_is_not_dead, EXACT) { check_survives_stop(1000); }
CASE(a_local_peer_stopped_for_ten_seconds_is_not_dead, SHM) { check_survives_stop(10000); }

CASE(teardown_does_not_wait_for_a_stopped_peer, EXACT)
{
    struct end *e = pair(.size = SIZE);
    works(e);
    if (client) {
        REPEAT(i, 16)
            post(e, i % 2 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, .length = SIZE);
        freeze();
    } else {
        barrier();
        destroy_ends();
        barrier();
    }
}

/* The client writes without pause until a Write fails; the server revokes access meanwhile. */
static void check_revocation(void (*revoke)(struct end *))
{
    specified_timeouts();
    REPEAT(round, 5) {
        struct end *e = pair(.size = SIZE, .timeout = 14, .retry = 3);
        if (client) {
            memset(e->buf, 1, SIZE);
            do
                post(e, IBV_WR_RDMA_WRITE, .length = round % 2 ? 64 : SIZE);
            while (next_completion(HERE, e->send_cq).status == IBV_WC_SUCCESS);
            barrier();
        } else {
            UNTIL(*(volatile uint8_t *)e->buf == 1 || peer_waits());
            revoke(e);
            memset(e->buf, UNTOUCHED, SIZE);
            barrier();
            PRISTINE(e->buf, SIZE);
        }
    }
}

static void deregister(struct end *e)
{
    OK(ibv_dereg_mr(e->mr));
    e->mr = NULL;
}

static void fail_qp(struct end *e) { OK(move_to(e, IBV_QPS_ERR)); }

CASE(deregistration_stops_writes_in_flight, MANUAL | EXACT) { check_revocation(deregister); }
CASE(a_qp_error_stops_writes_in_flight, MANUAL | EXACT) { check_revocation(fail_qp); }
CASE(destroying_a_qp_stops_writes_in_flight, MANUAL | EXACT) { check_revocation(destroy_qp); }

static void *freeze_in_thread(void *unused)
{
    freeze();
    return NULL;
}

/* The writer is stopped at an arbitrary point, perhaps between checking a key and using it. */
CASE(a_resumed_writer_cannot_use_a_key_that_died_meanwhile, SHM)
{
    REPEAT(round, 30) {
        struct end *e = pair(.size = SIZE);
        if (server) {
            barrier();
            deregister(e);
            memset(e->buf, UNTOUCHED, SIZE);
            barrier();
            barrier();
            PRISTINE(e->buf, SIZE);
            continue;
        }
        pthread_t freezer;
        memset(e->buf, 1, SIZE);
        perform(e, IBV_WR_RDMA_WRITE, .length = SIZE);
        OK(pthread_create(&freezer, NULL, freeze_in_thread, NULL));
        do
            post(e, IBV_WR_RDMA_WRITE, .length = SIZE);
        while (next_completion(HERE, e->send_cq).status == IBV_WC_SUCCESS);
        OK(pthread_join(freezer, NULL));
        barrier();
    }
}

CASE(our_threads_take_no_signals, ANY)
{
    struct end *e = pair();
    works(e);
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    OK(pthread_sigmask(SIG_BLOCK, &term, NULL));
    OK(kill(getpid(), SIGTERM)); /* fatal if any thread has it unblocked */
    works(e);
    EQ(sigtimedwait(&term, NULL, &(struct timespec){0}), SIGTERM);
}

static unsigned count_descriptors(bool only_inheritable)
{
    unsigned count = 0;
    DIR *all = MADE(opendir("/proc/self/fd"));
    for (struct dirent *entry; (entry = readdir(all));)
        count += !only_inheritable || !(fcntl(atoi(entry->d_name), F_GETFD) & FD_CLOEXEC);
    closedir(all);
    return count;
}

CASE(descriptors_close_on_exec, ANY)
{
    unsigned before = count_descriptors(true);
    works(pair(.channel = true));
    works(cm_pair(PARAM()));
    EQ(count_descriptors(true), before);
}

CASE(connections_leak_no_descriptors, MANUAL)
{
    unsigned settled = 0;
    REPEAT(round, 50) {
        works(pair(.channel = true));
        destroy_ends();
        if (round == 5)
            settled = count_descriptors(false);
    }
    /* A connection to the peer may be in the middle of closing at either count. */
    UNTIL(count_descriptors(false) <= settled + 8);
}

static void scribble(void *e) { memset(((struct end *)e)->buf, 0, ((struct end *)e)->shape.size); }

CASE(a_fork_leaves_the_parent_working, ANY)
{
    OK(ibv_fork_init());
    struct end *e = cm_pair(PARAM());
    works(e);
    in_child(has(EXACT) ? scribble : free, has(EXACT) ? e : NULL);
    barrier();
    works(e);
    PRISTINE(e->buf, 1000);
    no_cm_event();
}

static void use_inherited_handles(void *inherited)
{
    struct end *e = inherited;
    struct ibv_wc wc;
    CHECK(try_post(e, IBV_WR_SEND) > 0);
    CHECK(ibv_poll_cq(e->recv_cq, 1, &wc) <= 0);
    CHECK(!ibv_reg_mr(e->pd, e->buf, 8, 0));
    /* Whatever these return, they must not reach the parent's objects. */
    move_to(e, IBV_QPS_ERR);
    ibv_destroy_qp(e->qp);
    ibv_dereg_mr(e->mr);
}

CASE(inherited_handles_fail_cleanly, EXACT)
{
    struct end *e = pair();
    works(e);
    in_child(use_inherited_handles, e);
    works(e);
}

static void connect_afresh(void *unused) { works(pair()); }

CASE(a_child_can_open_the_device_afresh, MANUAL)
{
    struct end *e = pair();
    works(e);
    client ? in_child(connect_afresh, NULL) : connect_afresh(NULL);
    works(e);
}

CASE(work_for_a_killed_peer_runs_out_of_retries, MANUAL)
{
    if (server)
        become_mortal();
    specified_timeouts();
    struct end *waiting = pair(.timeout = 15, .retry = 3), *idle = pair(.timeout = 15, .retry = 3);
    works(idle);
    if (client)
        post(waiting, IBV_WR_SEND, .id = 1); /* finds no receive */
    barrier();
    if (server)
        raise(SIGKILL);
    barrier();
    send_ends(waiting, 1, IBV_WC_RETRY_EXC_ERR);
    post(idle, IBV_WR_RDMA_WRITE, .id = 2, .length = 32 * KIB);
    send_ends(idle, 2, IBV_WC_RETRY_EXC_ERR);
}

CASE(a_child_does_not_keep_its_killed_parent_alive, SHM)
{
    if (server)
        become_mortal();
    struct end *e = pair(HASTY);
    works(e);
    if (server) {
        int lifeline[2];
        OK(pipe(lifeline));
        /* The child outlives the client's check, for the client's exit is what ends its wait. */
        if (!fork()) {
            EQ(write(lifeline[1], "", 1), 1);
            wait_for_hang_up();
            _exit(0);
        }
        CHECK(readable(lifeline[0], TIME_LIMIT * 1000));
        raise(SIGKILL);
    }
    barrier();
    post(e, IBV_WR_SEND, .id = 1);
    send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
}

static void take_one_message(void *unused)
{
    struct end *e = pair();
    post_receive(e, 1, 0, 8);
    barrier();
    client ? perform(e, IBV_WR_SEND, .length = 8) : received(e, 1);
}

CASE(a_message_is_acknowledged_before_its_receiver_exits, MANUAL)
{
    REPEAT(round, 10)
        server ? in_child(take_one_message, NULL) : take_one_message(NULL);
}

static void sleep_for_one_message(void *unused)
{
    struct end *e = pair(.channel = true);
    post_receive(e, 1, 0, 8);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    barrier();
    if (client) {
        perform(e, IBV_WR_SEND, .length = 8);
        return;
    }
    CHECK(readable(e->channel->fd, TIME_LIMIT * 1000));
    exit(0);
}

CASE(a_message_is_acknowledged_before_the_receiver_that_it_woke_exits, MANUAL | EXACT)
{
    REPEAT(round, 10)
        server ? in_child(sleep_for_one_message, NULL) : sleep_for_one_message(NULL);
}

static volatile sig_atomic_t is_posting;

static void exit_if_posting(int signal)
{
    if (is_posting)
        exit(0);
}

/* The server answers until a signal catches it at that. By then its ACKs wait for the answers. */
static void answer_until_interrupted(void *unused)
{
    struct end *e = pair();
    post_receive(e, 1, 0, 8);
    signal(SIGALRM, exit_if_posting);
    barrier();
    for (unsigned round = 0;; round++) {
        struct ibv_wc wc;
        if (client)
            post(e, IBV_WR_SEND, .length = 8);
        UNTIL(ibv_poll_cq(e->recv_cq, 1, &wc) || (client && peer_waits()));
        if (client && peer_waits())
            return;
        post_receive(e, 1, 0, 8);
        if (server && round == 100)
            ualarm(200, 200);
        is_posting = 1;
        if (server)
            post(e, IBV_WR_SEND, .length = 8);
        is_posting = 0;
        while (ibv_poll_cq(e->send_cq, 1, &wc) > 0) {}
    }
}

CASE(a_signal_handler_may_exit_from_within_a_post, MANUAL | EXACT)
{
    REPEAT(round, 3) {
        server ? in_child(answer_until_interrupted, NULL) : answer_until_interrupted(NULL);
        barrier();
    }
}

CASE(a_message_is_acknowledged_before_its_qp_is_destroyed, MANUAL | EXACT)
{
    REPEAT(round, 50) {
        take_one_message(NULL);
        destroy_ends();
    }
}

/* A connection for tests of many processes: it costs nothing until both sides get SIGUSR1. */
CASE(a_round_for_each_prompt, PROMPTED)
{
    sigset_t prompt;
    sigemptyset(&prompt);
    sigaddset(&prompt, SIGUSR1);
    OK(pthread_sigmask(SIG_BLOCK, &prompt, NULL));
    for (struct end *e = cm_pair(PARAM());; sigwaitinfo(&prompt, NULL)) {
        works(e);
        puts("round");
    }
}

CASE(a_write_to_a_peer_that_has_died_fails, SHM)
{
    if (server)
        become_mortal();
    struct end *e = pair(HASTY);
    works(e);
    REPEAT(i, client ? 100 : 0)
        perform(e, IBV_WR_RDMA_WRITE, .length = 8);
    barrier();
    if (server)
        raise(SIGKILL);
    barrier();
    post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
    send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
}
