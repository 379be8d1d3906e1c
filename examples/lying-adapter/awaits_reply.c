/* RIGHT: it forgets a record only once the receiving program has said that it is stored. */
#include "journal.h"

int main(int argc, char **argv)
{
    int done = 0;
    if (join(argc, argv)) {
        while (done < RECORDS && send_number(done) && receive_number(done))
            done++;
        printf("forgot %d records\n", done);
    } else {
        for (bool open = true; open && done < RECORDS && receive_number(done); done++)
            open = send_number(done);
        printf("stored %d records\n", done);
    }
    return 0;
}
