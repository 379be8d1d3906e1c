/* Failing, waiting and the test pattern. */
#include "suite.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

static _Thread_local char activity[128];

void fail_at(WHERE, const char *format, ...)
{
    int error = errno;
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (*activity)
        fprintf(stderr, " [%s]", activity);
    fprintf(stderr, " (errno: %s)\n", strerror(error));
    _exit(1);
}

void doing(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(activity, sizeof activity, format, arguments);
    va_end(arguments);
}

void check_equal(WHERE, const char *what, long long seen, long long expected)
{
    if (seen != expected)
        fail_at(file, line, "%s is %lld (%#llx), expected %lld (%#llx)", what, seen, seen, expected,
                expected);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void sleep_ms(unsigned ms)
{
    struct timespec left = {ms / 1000, ms % 1000 * 1000000};
    while (nanosleep(&left, &left))
        ;
}

void keep_waiting(WHERE, const char *what, double start)
{
    double waited = now() - start;
    if (waited > TIME_LIMIT)
        fail_at(file, line, "timed out waiting for %s", what);
    if (waited > 200e-6)
        usleep(waited > 0.05 ? 1000 : 20);
}

bool readable(int fd, int ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, ms) == 1;
}

void set_nonblocking(int fd) { OK(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK)); }

/* Does not repeat at any power of two, so a misplaced packet or page shows. */
static uint8_t pattern(size_t offset, unsigned seed)
{
    return ((offset + seed * 0x51ED27ull + 1) * 0x9E3779B97F4A7C15ull >> 40) % UNTOUCHED;
}

void fill(void *bytes, size_t length, unsigned seed)
{
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)bytes)[i] = pattern(i, seed);
}

static void check_byte(WHERE, const uint8_t *bytes, size_t i, size_t length, uint8_t expected)
{
    if (bytes[i] != expected)
        fail_at(file, line, "byte %zu of %zu is %#x, expected %#x", i, length, bytes[i], expected);
}

void check_filled(WHERE, const void *bytes, size_t length, unsigned seed)
{
    for (size_t i = 0; i < length; i++)
        check_byte(file, line, bytes, i, length, pattern(i, seed));
}

void check_uniform(WHERE, const void *bytes, size_t length, uint8_t value)
{
    for (size_t i = 0; i < length; i++)
        check_byte(file, line, bytes, i, length, value);
}
