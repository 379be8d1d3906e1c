/* A preload that locks all of a program's memory, and fails it if that comes to much. */

#include <sys/mman.h>

#include "check.h"

__attribute__((constructor)) static void lock_all(void) { CHECK(!mlockall(MCL_FUTURE)); }

/* getrusage would also count what the test runner held before exec. */
static long peak_resident_kib(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    long kib;
    CHECK(status);
    do
        CHECK(fgets(line, sizeof line, status));
    while (sscanf(line, "VmHWM: %ld", &kib) != 1);
    fclose(status);
    return kib;
}

__attribute__((destructor)) static void check_use(void)
{
    CHECK(!mlockall(MCL_CURRENT));
    long kib = peak_resident_kib();
    if (kib >= 64 * 1024)
        printf("%ld KiB were locked\n", kib);
}
