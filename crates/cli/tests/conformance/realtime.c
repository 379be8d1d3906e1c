/* The device beside a program that holds its processor at a real-time priority. */
#include "suite.h"

#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* Shorter than the 950 ms after which Linux lets other threads in. */
#define SPIN_LIMIT 0.8
#define SPIN_UNTIL(condition)                                                                      \
    for (double start_ = now(); !(condition);)                                                     \
    CHECK(now() - start_ < SPIN_LIMIT)

/* The two sides take different processors. */
static void pin(void)
{
    cpu_set_t allowed, own = {0};
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    for (int cpu = 0, skip = server; !CPU_COUNT(&own); cpu++)
        if (CPU_ISSET(cpu, &allowed) && !skip--)
            CPU_SET(cpu, &own);
    OK(sched_setaffinity(0, sizeof own, &own));
}

/* Stands for a machine with one processor: nothing that we start can leave ours. */
static void confine(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sched_setaffinity, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    pin();
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}));
}

static void schedule(int policy, int priority)
{
    OK(sched_setscheduler(0, policy, &(struct sched_param){priority}));
}

/* An ordinary user has been started with priority 1. */
static int highest_priority(void) { return geteuid() ? 1 : sched_get_priority_max(SCHED_FIFO); }

struct program {
    int policy;
    /* It has the highest priority that it may, so only another processor helps. */
    bool is_highest;
    /* When it pins itself, and when it becomes real-time. */
    bool pins_first, schedules_first;
};

static void spin_on_memory(void *argument)
{
    const struct program *program = argument;
    int priority = server && program->is_highest ? highest_priority() : 1;
    if (program->pins_first)
        program->is_highest ? pin() : confine();
    if (program->schedules_first)
        schedule(program->policy, priority);
    struct end *e = pair();
    works(e);
    if (!program->pins_first)
        pin();
    if (!program->schedules_first)
        schedule(program->policy, priority);
    barrier();
    if (client) {
        sleep_ms(5);
        perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1);
    } else {
        SPIN_UNTIL(*(volatile uint64_t *)e->buf != UINT64_MAX);
    }
    barrier();
}

CASE(a_target_that_spins_on_memory_serves_requests, REALTIME)
{
    static const struct program programs[] = {
        {SCHED_FIFO, .pins_first = true, .schedules_first = true},
        {SCHED_RR, .pins_first = true, .schedules_first = true},
        {SCHED_FIFO, .pins_first = true},
        {SCHED_FIFO},
    };
    EACH(program, programs) {
        doing("program %td", program - programs);
        in_child(spin_on_memory, (void *)program);
    }
}

CASE(a_target_that_spins_at_its_highest_priority_serves_requests, REALTIME)
{
    REPEAT(schedules_first, 2)
        in_child(spin_on_memory, &(struct program){SCHED_FIFO, true, true, schedules_first});
}

/* Returns whether any thread was real-time, and gives each `policy` unless that is -1. */
static bool visit_threads(int policy)
{
    bool any = false;
    DIR *threads = MADE(opendir("/proc/self/task"));
    for (struct dirent *entry; (entry = readdir(threads));) {
        any |= sched_getscheduler(atoi(entry->d_name)) == SCHED_FIFO;
        if (policy >= 0)
            OK(sched_setscheduler(atoi(entry->d_name), policy, &(struct sched_param){0}));
    }
    closedir(threads);
    return any;
}

#define has_real_time_thread() visit_threads(-1)

/* Only our thread sends again after an RNR NAK, and here it is left with no priority. */
CASE(a_program_that_polls_lets_timers_run, REALTIME | RNR)
{
    confine();
    struct end *e = pair();
    works(e);
    visit_threads(SCHED_OTHER);
    schedule(SCHED_FIFO, 1);
    barrier();
    struct ibv_wc wc;
    if (server) {
        post(e, IBV_WR_SEND);
        SPIN_UNTIL(ibv_poll_cq(e->send_cq, 1, &wc));
        OK(wc.status);
    } else {
        stays_empty(e->recv_cq);
        post_receive(e, 1, 0, 0);
        received(e, 1);
    }
}

/* On the wire, the request comes by way of the keeper that the server has started. */
CASE(a_server_that_spins_gets_its_connection_request, REALTIME)
{
    confine();
    schedule(SCHED_FIFO, 1);
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    barrier();
    if (server)
        SPIN_UNTIL(readable(cm_channel()->fd, 0));
    works(cm_join(id, SHAPE(), PARAM()));
}

CASE(heavy_work_for_an_ordinary_program_is_not_real_time, REALTIME)
{
    OK(setenv("SOFTVERBS_DIRECT", "off", 1));
    struct end *e = pair(.size = 4 * MIB);
    if (server)
        UNTIL(has_real_time_thread());
    barrier();
    if (server)
        UNTIL(!has_real_time_thread());
    while (client && !peer_waits())
        perform(e, IBV_WR_RDMA_WRITE, .length = 4 * MIB);
    barrier();
    if (server)
        UNTIL(has_real_time_thread());
}

CASE(a_limit_on_real_time_work_does_not_kill_an_ordinary_program, REALTIME)
{
    OK(setenv("SOFTVERBS_DIRECT", "off", 1));
    OK(setrlimit(RLIMIT_RTTIME, &(struct rlimit){1000, 1000}));
    struct end *e = pair(.size = 16 * MIB);
    CHECK(!has_real_time_thread());
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = 16 * MIB);
    barrier();
}

CASE(a_long_read_keeps_to_a_limit_that_is_set_later, REALTIME)
{
    OK(setenv("SOFTVERBS_DIRECT", "off", 1));
    struct end *e = pair(.size = 128 * MIB);
    if (server)
        OK(setrlimit(RLIMIT_RTTIME, &(struct rlimit){20000, 20000}));
    pin();
    barrier();
    if (client) {
        sleep_ms(5);
        perform(e, IBV_WR_RDMA_READ, .length = 128 * MIB);
    }
    barrier();
}
