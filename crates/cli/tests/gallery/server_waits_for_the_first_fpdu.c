/*
 * An iWARP server speaks first to a client that sends no ready-to-receive message.
 *
 * options: --explain --mpa-rtr none --mpa-hold forever
 * iwarp: the passive iWARP side has waited 5 s for the first FPDU
 */
#include "common/gallery.h"

int main(int argc, char **argv)
{
    connected(argc, argv);
    struct end *sender = wrong ? &b : &a, *receiver = wrong ? &a : &b; /* The mistake. */
    MUST(!receive(receiver, 64) && !post(sender) && completes(sender) && completes(receiver));
    return finish();
}
