/*
 * What the gallery's programs share. Each makes one mistake when run with the argument `wrong`,
 * and is its own corrected twin with `right`. Its first comment tells the test how to run it:
 *
 *     options: OPTIONS     for `softverbs run`
 *     LINKS: PATTERN       a line that it draws on each of `shm`, `roce` and `iwarp`; * is any text
 *     explore: PATTERN     it passes by default, and `softverbs explore` finds a group with this line
 *
 * Both ends of a connection, `a` and `b`, are in the one process.
 */
#pragma once

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIZE 8192
#define QKEY 0x1234
#define REMOTE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define ALL (IBV_ACCESS_LOCAL_WRITE | REMOTE)
#define RTR_MASK                                                                                   \
    (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |                \
     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)

/* Ends the program with status 1 unless the condition holds. */
#define MUST(condition) must(!!(condition), #condition, __FILE__, __LINE__)
void must(bool holds, const char *condition, const char *file, int line);

struct end {
    /* These have working values, which a program may change before they are used. */
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;
    int cq_size;

    struct ibv_cq *cq;
    struct ibv_qp *qp;
    /* SIZE bytes, registered with ALL. */
    char *buffer;
    struct ibv_mr *mr;
};

extern bool wrong;
extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct end a, b;

/* The steps of setting up, and all three at once. In `join`, `a` is the client. */
void start(int argc, char **argv);
void create(void);
void join(void);
void connected(int argc, char **argv);
/* Destroys all that the helpers have made. */
int finish(void);

/* What `create` and `finish` do for `a` and `b`, for a further pair. */
void create_pair(struct end *one, struct end *other);
void destroy_queues(struct end *e);

/* One transition, with all that it requires. */
void move(struct end *e, enum ibv_qp_state state);
/* Every transition up to `state`. */
void raise_to(struct end *e, enum ibv_qp_state state);
char *pages(void);
/* A region that `finish` deregisters. */
struct ibv_mr *region(void *start, size_t length, int access);

/* A request for `length` bytes at the start of `local` and at `offset` in `remote`. */
struct work {
    enum ibv_wr_opcode opcode;
    uint32_t length;
    struct ibv_mr *local, *remote;
    size_t offset;
    unsigned flags;
    struct ibv_ah *ah;
    uint32_t qkey;
};

/* By default a signalled Send of 64 bytes, between the ends' own regions. */
#define post(e, ...)                                                                               \
    post_work(e, (struct work){.opcode = IBV_WR_SEND,                                              \
                               .length = 64,                                                       \
                               .flags = IBV_SEND_SIGNALED,                                         \
                               .qkey = QKEY,                                                       \
                               __VA_ARGS__})
int post_work(struct end *e, struct work work);
int receive(struct end *e, uint32_t length);
/* Waits for a completion, and returns it, or whether it is a success. */
struct ibv_wc next_completion(struct end *e);
bool completes(struct end *e);
/* Waits for a byte of memory to take a value. */
void await_byte(const char *byte, char value);

extern struct rdma_event_channel *events;
/* A listener on 127.0.0.1, and an id with a route to its port plus `offset`. */
struct rdma_cm_id *listener(void);
struct rdma_cm_id *route_to(struct rdma_cm_id *server, int offset);
/* Like `listener`, not listening yet. */
struct rdma_cm_id *bound_id(void);
/* An id that `finish` destroys. */
struct rdma_cm_id *new_id(void);
/* Waits for an event and acknowledges it. */
enum rdma_cm_event_type next_event(void);
/* Connects `client` with the QP of `a`. Returns whether that of `b` has accepted it. */
bool establish(struct rdma_cm_id *client);
/* Its two halves. */
void request(struct rdma_cm_id *client);
bool accept_request(void);
