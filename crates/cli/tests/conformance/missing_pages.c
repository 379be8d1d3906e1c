/*
 * Regions whose pages are missing: ones that are paged on demand, files that were truncated, and pages
 * that the program took away behind the preload's back. The request fails, and both processes live.
 */
#include "suite.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#define SIZE (256 * KIB)

/* Unlike munmap, this keeps anything else from being mapped there. */
static void map_nothing_unseen(void *bytes)
{
    void *library = MADE(dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD));
    __typeof__(mmap) *map = MADE(dlsym(library, "mmap"));
    CHECK(map(bytes, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == bytes);
}

/* The program's own thread does the device's work while it polls. */
static void poll_until_peer_waits(struct end *e)
{
    struct ibv_wc wc;
    for (double start = now(); !peer_waits(); CHECK(now() - start < TIME_LIMIT))
        ibv_poll_cq(e->recv_cq, 1, &wc);
}

static void check_lost_memory(bool ours, void (*after_connecting)(void))
{
    static const struct work requests[] = {
        {IBV_WR_SEND, .length = 64},
        {IBV_WR_SEND, .length = SIZE},
        {IBV_WR_RDMA_WRITE, .length = 64},
        {IBV_WR_RDMA_WRITE, .length = SIZE},
        {IBV_WR_RDMA_READ, .length = 64},
        {IBV_WR_RDMA_READ, .length = SIZE},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8},
    };
    EACH(work, requests) {
        doing("opcode %d, %zu bytes", work->opcode, work->length);
        struct end *e = pair(.size = SIZE);
        works(e);
        post_receive(e, 1, 0, SIZE);
        if (after_connecting)
            after_connecting();
        if (ours)
            map_nothing_unseen(e->buf);
        barrier();
        if (client) {
            OK(post_work(e, *work));
            enum ibv_wc_status status = next_completion(HERE, e->send_cq).status;
            if (ours)
                EQ(status, IBV_WC_LOC_PROT_ERR);
            else
                CHECK(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR);
        } else {
            poll_until_peer_waits(e);
        }
        barrier();
    }
    works(pair());
}

static void block_signals(void)
{
    sigset_t all;
    sigfillset(&all);
    OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
}

static void crash(int signal) { FAIL("the program's handler got signal %d", signal); }

static void set_handlers(void)
{
    signal(SIGSEGV, crash);
    OK(sigaction(SIGBUS, &(struct sigaction){.sa_handler = crash}, NULL));
}

CASE(an_unmapped_local_region_gives_a_status, NAK | EXACT) { check_lost_memory(client, NULL); }
CASE(an_unmapped_remote_region_gives_a_status, NAK | EXACT) { check_lost_memory(server, NULL); }

CASE(an_unmapped_region_gives_a_status_whatever_the_handler, NAK | EXACT)
{
    check_lost_memory(client, set_handlers);
    check_lost_memory(server, set_handlers);
}

CASE(an_unmapped_region_gives_a_status_whatever_the_mask, NAK | EXACT)
{
    check_lost_memory(client, block_signals);
    check_lost_memory(server, block_signals);
    sigset_t mask;
    OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
    CHECK(sigismember(&mask, SIGSEGV) && sigismember(&mask, SIGBUS));
}

static void check_write_refused(struct end *e, struct ibv_mr *mr)
{
    block_signals();
    set_handlers();
    advertise(e, mr);
    if (client)
        refused(e, IBV_WR_RDMA_WRITE, .length = 64);
    else
        poll_until_peer_waits(e);
    barrier();
    OK(ibv_dereg_mr(mr));
}

CASE(a_truncated_file_gives_a_status, NAK | EXACT)
{
    struct end *e = pair();
    int fd = memfd_create("region", MFD_CLOEXEC);
    OK(ftruncate(fd, SIZE));
    void *file = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, file, SIZE, FULL_ACCESS));
    OK(ftruncate(fd, 0));
    check_write_refused(e, mr);
}

CASE(a_missing_page_on_demand_gives_a_status, NAK | EXACT)
{
    struct end *e = pair();
    uint8_t *bytes = map_buffer(SIZE);
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, bytes, SIZE, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
    OK(mprotect(bytes, SIZE, PROT_NONE));
    check_write_refused(e, mr);
}

CASE(the_death_of_a_peer_amid_writes_gives_a_status, NAK | EXACT)
{
    /* Only a peer that may be alive is waited for. */
    OK(setenv("SOFTVERBS_PATIENCE", "1000", 1));
    if (server)
        become_mortal();
    struct end *e = pair(HASTY, .size = 8 * MIB);
    works(e);
    block_signals();
    set_handlers();
    if (server) {
        UNTIL(((volatile uint8_t *)e->buf)[8 * MIB - 1] == 1);
        raise(SIGKILL);
    }
    enum ibv_wc_status status;
    do {
        e->buf[8 * MIB - 1] = !e->buf[8 * MIB - 1];
        post(e, IBV_WR_RDMA_WRITE, .length = 8 * MIB);
    } while (!(status = next_completion(HERE, e->send_cq).status));
    EQ(status, IBV_WC_RETRY_EXC_ERR);
    barrier();
}

static sigjmp_buf recovery;

static void recover(int signal) { siglongjmp(recovery, 1); }

CASE(the_programs_own_faults_reach_its_handler, SOLO | MANUAL)
{
    OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = recover}, NULL));
    struct end *e = pair();
    works(e);
    volatile uint8_t *page = map_buffer(1);
    OK(mprotect((void *)page, 1, PROT_NONE));
    if (!sigsetjmp(recovery, 1)) {
        *page = 1;
        FAIL("the store did not fault");
    }
    works(e);
}
