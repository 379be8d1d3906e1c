/*
 * An iWARP server speaks first to a client of MPA revision 1.
 *
 * options: --strict --mpa-revision 1
 * iwarp: strict: * the passive iWARP side speaks first
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct end *sender = wrong ? &b : &a, *receiver = wrong ? &a : &b; /* The mistake. */
    MUST(!receive(receiver, 64) && !post(sender) && completes(sender) && completes(receiver));
    return finish();
}
