/* A preload that locks all of a program's memory, and fails it if that comes to much. */

#include <sys/mman.h>
#include <sys/resource.h>

#include "check.h"

__attribute__((constructor)) static void lock_all(void) { CHECK(!mlockall(MCL_FUTURE)); }

__attribute__((destructor)) static void check_use(void)
{
    struct rusage usage;
    CHECK(!mlockall(MCL_CURRENT) && !getrusage(RUSAGE_SELF, &usage));
    printf("%s", usage.ru_maxrss < 64 * 1024 ? "" : "over 64 MiB were locked\n");
}
