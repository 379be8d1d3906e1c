/* What the preload adds to malloc and free, beside the C library's own free in the same run. */

#include "scale.h"

enum { TURNS = 101, CALLS = 20000 };

void __libc_free(void *block);

/* The time of one malloc and one `release`, in nanoseconds. */
#define TIME(release, size)                                                                        \
    ({                                                                                             \
        double start = seconds();                                                                  \
        for (int i = 0; i < CALLS; i++) {                                                          \
            void *volatile block = malloc(size);                                                   \
            release(block);                                                                        \
        }                                                                                          \
        (seconds() - start) / CALLS * 1e9;                                                         \
    })

static void time_sizes(const char *state)
{
    /* One size for each way in which glibc frees: the two kinds of cached block, and the heap. */
    static const size_t sizes[] = {64, 512, 64 * KIB};
    for (const size_t *size = sizes; size < sizes + sizeof sizes / sizeof *sizes; size++) {
        double ours[TURNS], plain[TURNS];
        for (int turn = 0; turn < TURNS; turn++) {
            ours[turn] = TIME(free, *size);
            plain[turn] = TIME(__libc_free, *size);
        }
        char name[64];
        snprintf(name, sizeof name, "%s_%zu_ns", state, *size);
        report(name, median(ours, TURNS));
        snprintf(name, sizeof name, "%s_%zu_plain_ns", state, *size);
        report(name, median(plain, TURNS));
    }
}

void malloc_beside_regions(int count)
{
    time_sizes("unregistered");
    open_device();
    for (int i = 0; i < count; i++)
        register_memory(malloc(4 * KIB), 4 * KIB);
    time_sizes("registered");
}
