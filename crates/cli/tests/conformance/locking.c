/* mlockall within an ordinary user's 8 MiB, which whoever runs these cases must allow. */
#include "suite.h"

#include <sys/mman.h>

static void check_locked(void *page) { FAILS_WITH(msync(page, 1, MS_INVALIDATE), EBUSY); }

CASE(all_memory_is_locked_before_opening, PROMPTED)
{
    OK(mlockall(MCL_CURRENT | MCL_FUTURE));
    uint8_t *early = map_buffer(1);
    works(pair());
    check_locked(early);
    check_locked(map_buffer(1));
}

CASE(all_memory_is_locked_after_connecting, PROMPTED)
{
    struct end *e = pair();
    works(e);
    OK(mlockall(MCL_CURRENT | MCL_FUTURE));
    check_locked(e->buf);
    check_locked(map_buffer(1));
    works(e);
}
