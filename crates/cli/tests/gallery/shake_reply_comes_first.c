/*
 * A client takes the first completion of each exchange for that of its Send.
 *
 * explore: exit status
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct ibv_mr *question = region(pages(), SIZE, ALL);
    for (int round = 0; round < 4; round++) {
        MUST(!receive(&a, 64) && !receive(&b, 64) && !post(&a, .local = question));
        MUST(completes(&b) && !post(&b) && completes(&b));
        struct ibv_wc first = next_completion(&a), second = next_completion(&a);
        if (wrong) /* The mistake. */
            MUST(first.opcode == IBV_WC_SEND && second.opcode == IBV_WC_RECV);
        MUST(first.status == IBV_WC_SUCCESS && second.status == IBV_WC_SUCCESS);
    }
    return finish();
}
