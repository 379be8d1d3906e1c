/*
 * The program exits without destroying anything, which is only a warning.
 *
 * options: --strict
 * shm: warning: leaked at exit: 2 ibv_qp
 * shm: warning: leaked at exit: 1 ibv_pd
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    start(argc, argv);
    create();
    if (wrong) /* The mistake. */
        return 0;
    return finish();
}
