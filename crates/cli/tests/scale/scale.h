/* Many of everything: QPs, connections, processes, regions and threads. `scale CASE SIZE` checks
 * the data that it moves and prints figures, a name and a number to a line. The tests judge the
 * counts at small sizes, and scripts/compare the times at full size. */

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno);      \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

#define KIB 1024
#define MIB (1024 * KIB)

/* The cases. */
void many_qps(int count);
void many_connections(int count);
void many_processes(int count);
void many_regions(int count);
void large_region(int mebibytes);
void malloc_beside_regions(int count);
void many_threads(int count);
void asleep_in_epoll(int milliseconds);
void empty_poll_beside_peers(int count);
void idle_process(int milliseconds);

/* team.c: processes that work together, and what they use. */

/* This process's number in the team. The first one reports. */
extern int rank;
/* Zeroed memory, already in use, which a team that is formed later shares. */
void *shared(size_t bytes);
/* Returns in each of `size` processes. If one fails, all end. */
void form_team(int size);
/* Sleeps until the whole team has called it. */
void meet(void);
/* The sum of what each member of the team passes. */
double team_sum(double value);
/* Keeps this thread to one of the processors that the program was given. */
void pin(int number);
void report(const char *name, double value);
double seconds(void);
double median(double *values, int count);
/* Memory that is not a file's, with shared pages divided among their users. */
double memory_kib(void);
/* The number of descriptors for "fd", and of threads for "task". */
int count_own(const char *folder);

/* verbs.c */

extern struct ibv_context *context;
extern struct ibv_pd *pd;
/* What a peer must know to reach a QP and a region. */
struct card {
    uint32_t qpn, rkey;
    uint64_t address;
};

void open_device(void);
struct ibv_mr *register_memory(void *start, size_t length);
/* A region of new memory, filled with `byte`. */
struct ibv_mr *make_region(size_t length, int byte);
/* If it `sleeps`, waiting for it does not spin. */
struct ibv_cq *make_cq(int entries, bool sleeps);
struct ibv_qp *make_qp(struct ibv_cq *cq, int depth);
struct card card_of(struct ibv_qp *qp, struct ibv_mr *mr);
void connect_qp(struct ibv_qp *qp, uint32_t peer);
void post_receive(struct ibv_qp *qp, struct ibv_mr *mr, size_t offset, uint32_t length);
/* A Send of the start of `mr`, or a Write of it if there is a `target`. */
void post(struct ibv_qp *qp, struct ibv_mr *mr, uint32_t length, const struct card *target);
/* Waits for `count` completions, which must be successes. */
void complete(struct ibv_cq *cq, int count);
bool all_bytes_are(const void *start, size_t length, int byte);
