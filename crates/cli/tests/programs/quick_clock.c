/* Preloaded into perftest, which spins on gettimeofday for a fifth of a second before each figure,
 * to time its cycle counter. That would be most of a sweep's cost. softverbs reads other clocks. */

#include <sys/time.h>
#include <time.h>

enum { SPEED = 20 };

int gettimeofday(struct timeval *now, void *zone)
{
    struct timespec real;
    if (clock_gettime(CLOCK_MONOTONIC, &real))
        return -1;
    long long micros = real.tv_sec * 1000000LL * SPEED + real.tv_nsec * SPEED / 1000;
    *now = (struct timeval){ .tv_sec = micros / 1000000, .tv_usec = micros % 1000000 };
    return 0;
}
