/* WRONG: it forgets a record once its Send has completed, which only shows that an adapter has it.
 */
#include "journal.h"

int main(int argc, char **argv)
{
    int done = 0;
    if (join(argc, argv)) {
        while (done < RECORDS && send_number(done))
            done++;
        printf("forgot %d records\n", done);
    } else {
        while (done < RECORDS && receive_number(done))
            done++;
        printf("stored %d records\n", done);
    }
    return 0;
}
