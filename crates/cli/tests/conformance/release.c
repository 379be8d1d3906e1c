/* A program that has released everything is left with nothing of the library's, and can begin again. */
#include "suite.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

static unsigned count_entries(const char *path)
{
    unsigned count = 0;
    DIR *folder = MADE(opendir(path));
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

struct holdings holdings(void)
{
    unsigned threads = count_entries("/proc/self/task");
    return (struct holdings){count_entries("/proc/self/fd"), threads};
}

void check_holdings(WHERE, struct holdings before)
{
    struct holdings held = holdings();
    check_equal(file, line, "the count of threads", held.threads, before.threads);
    check_equal(file, line, "the count of descriptors", held.descriptors, before.descriptors);
}

static void connect_and_release(void)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    works(cm_join(id, SHAPE(.channel = true), PARAM()));
    if (has(MANUAL))
        works(pair(.size = MIB));
    barrier();
    if (server)
        OK(rdma_destroy_id(id));
    release_all();
}

CASE(connections_leave_nothing, EXACT)
{
    struct holdings before = holdings();
    REPEAT(round, 5) {
        doing("round %u", round);
        connect_and_release();
        holds_only(before);
    }
}

CASE(a_side_that_stays_open_meets_one_that_reopens, EXACT)
{
    if (server)
        device();
    REPEAT(round, 20) {
        struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
        works(cm_join(id, SHAPE(), PARAM()));
        barrier();
        if (client) {
            release_all();
        } else {
            cm_event(DISCONNECTED);
            destroy_ends();
            OK(rdma_destroy_id(id));
        }
    }
}

CASE(looking_leaves_nothing, SOLO)
{
    struct holdings before = holdings();
    struct ibv_device **list = MADE(ibv_get_device_list(NULL));
    CHECK(ibv_get_device_guid(list[0]));
    holds_only(before);
    ibv_free_device_list(list);

    CHECK(count_entries("/sys/class/infiniband") > 2);
    holds_only(before);

    struct rdma_addrinfo *found;
    OK(rdma_getaddrinfo("127.0.0.1", "7", NULL, &found));
    rdma_freeaddrinfo(found);
    rdma_free_devices(MADE(rdma_get_devices(NULL)));
    holds_only(before);
}

CASE(closing_the_device_releases_what_was_left_in_it, SOLO)
{
    struct holdings before = holdings();
    struct ibv_context *context = open_device();
    struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
    struct ibv_cq *cq = MADE(ibv_create_cq(context, 4, NULL, channel, 0));
    struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC};
    MADE(ibv_create_qp(MADE(ibv_alloc_pd(context)), &attr));
    OK(ibv_close_device(context));
    holds_only(before);
}

/* librdmacm's manual promises that its devices stay open. */
CASE(a_context_of_rdma_cm_outlives_its_list, SOLO)
{
    struct holdings before = holdings();
    struct ibv_context **list = MADE(rdma_get_devices(NULL)), *context = list[0];
    OK(fcntl(context->async_fd, F_GETFD) < 0);
    rdma_free_devices(list);
    EQ(context->async_fd, -1);

    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    holds_only(before);
    struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
    OK(fcntl(context->async_fd, F_GETFD) < 0);
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, LOCAL, 1000));
    cm_event(ADDR_RESOLVED);
    CHECK(id->verbs == context);
    OK(rdma_destroy_id(id));
    close_cm_channel();
    OK(ibv_dealloc_pd(pd));
    holds_only(before);
}

CASE(a_kept_context_gets_its_descriptor_back_as_it_was, SOLO)
{
    struct ibv_context **list = MADE(rdma_get_devices(NULL)), *context = list[0];
    OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
    rdma_free_devices(list);
    cm_channel();
    CHECK(context->async_fd >= 0);
    CHECK(fcntl(context->async_fd, F_GETFL) & O_NONBLOCK);
    close_cm_channel();
    FAILS_WITH(ibv_get_async_event(context, &(struct ibv_async_event){0}), EAGAIN);
}

CASE(the_default_pd_lasts_as_long_as_its_regions, SOLO)
{
    struct holdings before = holdings();
    struct ibv_mr *mr = NULL;
    REPEAT(round, 2) {
        struct rdma_cm_id *id;
        OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
        OK(rdma_resolve_addr(id, NULL, LOCAL, 1000));
        mr = mr ?: MADE(ibv_reg_mr(id->pd, map_buffer(8), 8, 0));
        CHECK(mr->pd == id->pd);
        OK(rdma_destroy_id(id));
    }
    OK(ibv_dereg_mr(mr));
    holds_only(before);
}

static void *await_event(void *context)
{
    FAIL("the wait ended with %d", ibv_get_async_event(context, &(struct ibv_async_event){0}));
}

CASE(a_wait_for_events_outlasts_the_list, SOLO)
{
    struct holdings before = holdings();
    struct ibv_context **list = MADE(rdma_get_devices(NULL)), *context = list[0];
    pthread_t thread = blocked_thread(await_event, context);
    sleep_ms(QUIET_MS);
    rdma_free_devices(list);
    sleep_ms(QUIET_MS);
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, NULL));
    UNTIL(holdings().threads == before.threads);
    holds_only(before);
}

enum { FIRST_FILE = 3, FILES = 32 };

static void check_files(void *unused)
{
    REPEAT(i, FILES) {
        struct stat file;
        OK(fstat(FIRST_FILE + i, &file));
        CHECK(S_ISREG(file.st_mode) && file.st_size == 0);
    }
}

static void close_all_with_a_list(void *unused)
{
    struct ibv_device **list = MADE(ibv_get_device_list(NULL));
    OK(ibv_close_device(MADE(ibv_open_device(list[0]))));
    closefrom(FIRST_FILE);
    REPEAT(i, FILES)
        EQ(memfd_create("own", 0), FIRST_FILE + i);
    in_child(check_files, NULL);
    struct ibv_context *context = MADE(ibv_open_device(list[0]));
    lone_end();
    release_all();
    OK(ibv_close_device(context));
    check_files(NULL);
}

CASE(a_daemon_may_close_every_descriptor, SOLO) { in_child(close_all_with_a_list, NULL); }

static void end_the_main_thread(void *unused)
{
    connect_and_release();
    pthread_exit(NULL);
}

CASE(the_process_ends_with_its_last_thread, EXACT) { in_child(end_the_main_thread, NULL); }

/* For tests of what a device remembers: opens it, says how it is, closes it and awaits SIGUSR1. */
CASE(a_report_for_each_prompt, PROMPTED)
{
    sigset_t prompt;
    sigemptyset(&prompt);
    sigaddset(&prompt, SIGUSR1);
    OK(pthread_sigmask(SIG_BLOCK, &prompt, NULL));
    for (unsigned round = 0;; round++) {
        struct ibv_port_attr port;
        OK(ibv_query_port(device(), 1, &port));
        const char *pd = ibv_alloc_pd(device()) ? "made" : "refused";
        release_all();
        printf("%u: %s, PD %s\n", round, ibv_port_state_str(port.state), pd);
        sigwaitinfo(&prompt, NULL);
    }
}
