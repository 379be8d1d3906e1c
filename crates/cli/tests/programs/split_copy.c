/*
 * The most that two processors can copy from one process's private memory to another's, with one copy
 * for each byte, if each message is whole before the next begins.
 *
 *   split_copy BYTES CPU CPU
 *
 * Each process copies half of a message with one system call, and then waits for the other. There are no
 * keys, queues or completions. It prints its MiB a second.
 */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

enum { MIB = 1 << 20, TOTAL_MIB = 1500 };

struct side {
    _Alignas(128) _Atomic long copied;
    _Atomic pid_t thread;
};

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* The calls name a sleeping thread, since they write to the kernel's record of the one that they name. */
static void *sleep_for_good(void *side)
{
    ((struct side *)side)->thread = gettid();
    pause();
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc == 4);
    const size_t length = atol(argv[1]);
    const long count = (long)TOTAL_MIB * MIB / length;
    struct side *sides =
        mmap(NULL, 2 * sizeof *sides, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *message = aligned_alloc(4096, length);
    CHECK(sides != MAP_FAILED && message);
    const pid_t child = fork();
    CHECK(child >= 0);
    const int receives = child == 0;
    struct side *ours = &sides[receives], *theirs = &sides[!receives];

    cpu_set_t cpu;
    pthread_t sleeper;
    CPU_ZERO(&cpu);
    CPU_SET(atoi(argv[2 + receives]), &cpu);
    CHECK(!sched_setaffinity(0, sizeof cpu, &cpu));
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    memset(message, receives, length);
    /* Neither spins for ever if the other fails. */
    alarm(20);
    CHECK(!pthread_create(&sleeper, NULL, sleep_for_good, ours));
    while (!theirs->thread)
        sched_yield();

    const pid_t other = theirs->thread;
    const struct iovec half = {message + receives * length / 2, length / 2};
    const double start = seconds();
    for (long copied = 1; copied <= count; copied++) {
        ssize_t moved = (receives ? process_vm_readv : process_vm_writev)(other, &half, 1, &half, 1, 0);
        CHECK(moved == (ssize_t)half.iov_len);
        atomic_store_explicit(&ours->copied, copied, memory_order_release);
        while (theirs->copied < copied) {
        }
    }
    const double time = seconds() - start;
    if (receives)
        return memchr(message, 1, length) != NULL;
    int status;
    CHECK(wait(&status) == child && status == 0);
    printf("total %.1f\n", TOTAL_MIB / time);
}
