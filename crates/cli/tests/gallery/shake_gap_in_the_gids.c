/*
 * The search for a RoCEv2 GID ends at the first empty entry of the table.
 *
 * explore: exit status
 */
#include "common/gallery.h"

#include <errno.h>

int main(int argc, char **argv)
{
    start(argc, argv);
    struct ibv_gid_entry entry;
    for (int index = 0;; index++) {
        int error = ibv_query_gid_ex(context, 1, index, &entry, 0);
        if (!error && entry.gid_type == IBV_GID_TYPE_ROCE_V2)
            break;
        MUST(!error || (!wrong && error == ENODATA)); /* The mistake. */
    }
    return finish();
}
