/* What a forked child sees of memory from ibv_alloc_buf. */
#include "suite.h"

#include <pthread.h>
#include <sys/wait.h>

static const size_t sizes[] = {1, 300 * KIB, 64 * MIB};
static uint8_t *buffers[COUNT(sizes)];

/* These are registered before the library is loaded, as a program's own locks would be. */
static void prepare(void) { buffers[0][0] = 'p'; }
static void in_parent(void) { buffers[0][0] = 'l'; }
static void in_the_child(void) { EQ(buffers[0][0], 'p'); }

static void check_snapshot(void *unused)
{
    FILLED(buffers[1], sizes[1], 1);
    EQ(buffers[2][sizes[2] / 2], 'a');
    EQ(buffers[2][sizes[2] - 1], 0);
}

CASE(a_child_sees_allocated_memory_as_it_was, EXACT)
{
    OK(pthread_atfork(prepare, in_parent, in_the_child));
    struct end *e = pair(.size = sizes[1]);
    void *handles[COUNT(sizes)], *(*allocate)() = MADE(dlsym(RTLD_DEFAULT, "ibv_alloc_buf"));
    REPEAT(i, COUNT(sizes))
        buffers[i] = MADE(allocate(e->pd, sizes[i], &handles[i]));
    fill(buffers[1], sizes[1], 1);
    buffers[2][sizes[2] / 2] = 'a';
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, buffers[1], sizes[1], FULL_ACCESS));

    int changed[2], status;
    OK(pipe(changed));
    pid_t child = fork();
    if (!child) {
        CHECK(readable(changed[0], TIME_LIMIT * 1000));
        check_snapshot(NULL);
        in_child(check_snapshot, NULL);
        memset(buffers[1], 0, sizes[1]);
        NEWER(ibv_free_buf)(handles[1]);
        _exit(0);
    }
    advertise(e, mr);
    fill(e->buf, sizes[1], 2);
    if (client) {
        perform(e, IBV_WR_RDMA_WRITE, .length = sizes[1]);
        /* On iWARP, only a Read that follows it shows that a Write has landed. */
        perform(e, IBV_WR_RDMA_READ, .length = 1);
        fill(buffers[1], sizes[1], 2);
    }
    barrier();
    buffers[2][sizes[2] - 1] = 'b';
    NEWER(ibv_free_buf)(handles[2]);
    EQ(write(changed[1], "", 1), 1);
    EQ(waitpid(child, &status, 0), child);
    OK(status);
    FILLED(buffers[1], sizes[1], 2);
    OK(ibv_dereg_mr(mr));
}
