/*
 * The conformance suite: what the InfiniBand specification, rdma-core's manual and softverbs'
 * own promises say that a program may rely on. It uses only the system's headers and libraries,
 * so it runs on any device.
 *
 * Every case runs in two processes, the client and the server, which both execute the case's
 * body. They keep in step over a TCP side channel. Unless a case says otherwise, the client is
 * the requester. See main.c for the command line.
 */
#pragma once

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "old_glibc.h"

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define REPEAT(i, count) for (unsigned i = 0; i < (count); i++)
#define EACH(item, array) for (__auto_type item = (array); item < (array) + COUNT(array); item++)

/* ---- Cases (main.c) ---- */

/* What a link may offer and a case may need. */
enum feature {
    ANY = 0,
    MANUAL = 1 << 0,    /* QPs can be connected with ibv_modify_qp alone */
    UC = 1 << 1,        /* unreliable connections */
    UD = 1 << 2,        /* unreliable datagrams */
    RNR = 1 << 3,       /* a Send waits for a receive */
    NAK = 1 << 4,       /* a request completes with the responder's verdict */
    IB_CM = 1 << 5,     /* rdma_cm runs over the InfiniBand CM */
    IWARP = 1 << 6,     /* rdma_cm runs over MPA */
    ATOMIC = 1 << 7,    /* compare-and-swap, fetch-and-add */
    WRITE_IMM = 1 << 8, /* Write with immediate data */
    SEND_IMM = 1 << 9,  /* Send with immediate data */
    IPV6 = 1 << 10,     /* --local6 and --peer6 are given */
    SHM = 1 << 11,      /* the peers are joined by softverbs' shared memory */
    EXACT = 1 << 12,    /* neither end is Linux's rxe or siw, which fail the case */
    SOLO = 1 << 13,     /* the case has no traffic, so one link per transport is enough */
    WIRE = 1 << 14, /* the client may take UDP port 4791 and speak RoCEv2 to softverbs by hand */
    PROMPTED = 1 << 15, /* whoever runs the case also signals it and ends it */
    PATHS = 1 << 16,    /* both devices have a port 2, and their first GIDs reach each other */
    ALLOCATED = 1 << 17, /* buffers come from ibv_alloc_buf */
    REALTIME = 1 << 18,  /* both sides may be real-time, and there are two processors */
    ROOT = 1 << 19,      /* both sides start as root */
    ROCE = 1 << 20,      /* GIDs are IP addresses */
    INFINIBAND = 1 << 21, /* ports have LIDs */
};

void add_case(const char *file, const char *name, unsigned needs, void (*body)(void));

#define CASE(name, needs)                                                                          \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        add_case(__FILE_NAME__, #name, needs, name);                                               \
    }                                                                                              \
    static void name(void)

extern bool client, server;
extern const char *device_name;
extern struct sockaddr_storage local_address, peer_address;

bool has(unsigned features);
/* Makes local_address and peer_address the IPv6 ones. */
void use_ipv6(void);

/* ---- Checks and time (check.c) ---- */

/* The longest that anything which must happen may take, in seconds. */
#define TIME_LIMIT 20.0
/* How long we watch for something that must not happen. */
#define QUIET_MS 50

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line,
                                                             const char *format, ...);
/* Says what a loop is doing, for the failure message. */
__attribute__((format(printf, 1, 2))) void doing(const char *format, ...);
void check_equal(const char *file, int line, const char *what, long long seen, long long expected);

/* Helpers take the place of their call, so that a failure names the line in the case. */
#define HERE __FILE_NAME__, __LINE__
#define WHERE const char *file, int line

#define FAIL(...) fail_at(HERE, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("not true: %s", #condition))
#define EQ(seen, expected) check_equal(HERE, #seen, (long long)(seen), (long long)(expected))
#define OK(call) EQ(call, 0)
#define MADE(call) ((call) ?: (FAIL("NULL from %s", #call), (__typeof__(call))NULL))
/* A function that the system's headers may be too old to declare. */
#define NEWER(name) ((int (*)())MADE(dlsym(RTLD_DEFAULT, #name)))
/* A call that reports `error` through errno, returning NULL or -1. */
#define NULL_WITH(call, error) (errno = 0, CHECK(!(call)), EQ(errno, error))
#define FAILS_WITH(call, error) (errno = 0, EQ(call, -1), EQ(errno, error))

double now(void);
void sleep_ms(unsigned ms);
/* One turn of a wait that began at `start`: spins at first, then naps, and fails at the limit. */
void keep_waiting(WHERE, const char *what, double start);
#define UNTIL(condition)                                                                           \
    for (double start_ = now(); !(condition);)                                                     \
    keep_waiting(HERE, #condition, start_)

bool readable(int fd, int ms);
void set_nonblocking(int fd);

/* Buffers start full of this byte, which the test pattern never contains. */
#define UNTOUCHED 0xFF
void fill(void *bytes, size_t length, unsigned seed);
void check_filled(WHERE, const void *bytes, size_t length, unsigned seed);
void check_uniform(WHERE, const void *bytes, size_t length, uint8_t value);
#define FILLED(...) check_filled(HERE, __VA_ARGS__)
#define UNIFORM(...) check_uniform(HERE, __VA_ARGS__)
#define PRISTINE(bytes, length) UNIFORM(bytes, length, UNTOUCHED)

/* ---- The other process (peer.c) ---- */

void meet_peer(uint16_t port);
void tell(const void *bytes, size_t length);
void hear(WHERE, void *bytes, size_t length);
#define TELL(value) tell(&(value), sizeof(value))
#define HEAR(value) hear(HERE, &(value), sizeof(value))
void barrier_at(WHERE);
/* Returns once both processes have reached a barrier. */
#define barrier() barrier_at(HERE)
/* Whether the peer is waiting at the next barrier. */
bool peer_waits(void);
/* Blocks, reading nothing, until the peer has exited. */
void wait_for_hang_up(void);

/* Stops this process with SIGSTOP between the peer's next two barriers. */
void freeze(void);
/* Continues the case in a child, which must end by SIGKILL. The peer's next barrier follows it. */
void become_mortal(void);
/* Runs `body` in a forked child, which must exit with status 0. */
void in_child(void (*body)(void *), void *argument);
/* Starts a child that keeps a copy of each descriptor for a moment, as one does until its exec. */
void start_slow_child(void);
/* Runs `body` in a thread and returns once that thread is blocked. */
pthread_t blocked_thread(void *(*body)(void *), void *argument);
/* Checks how `wait`, which must block and return -1 on failure, meets signals and cancellation. */
void check_interruptible(int (*wait)(void *), void *argument);
void check_cancellable(int (*wait)(void *), void *argument);
/* Checks that `destroy` blocks until `acknowledge` has been called. */
void check_waits_for_ack(int (*destroy)(void *), void *object, void (*acknowledge)(void *),
                         void *event);

/* ---- One end of a connection (fixture.c) ---- */

#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)
#define GRH_SIZE 40
#define QKEY 0x11223344

/* How an end is built and connected. */
struct shape {
    enum ibv_qp_type type;
    size_t size;
    unsigned depth, sge, inline_size, cq_size;
    bool channel, srq, signal_all, wr_api;
    /* IBV_QP_EX_WITH_* beyond Send, Write and Read. */
    uint64_t more_operations;
    /* Share this end's PD, buffer, CQs and SRQ. */
    const struct end *beside;
    /* The rest counts only on a MANUAL link. */
    enum ibv_mtu mtu;
    uint32_t psn, qkey;
    uint16_t pkey_index;
    uint8_t sl, path_bits;
    unsigned access;
    uint8_t timeout, retry, rnr_retry, rnr_timer, reads_out, reads_in;
};

#define SHAPE(...)                                                                                 \
    ((struct shape){.type = IBV_QPT_RC,                                                            \
                    .size = 32 * KIB,                                                              \
                    .depth = 32,                                                                   \
                    .sge = 4,                                                                      \
                    .inline_size = 64,                                                             \
                    .cq_size = 256,                                                                \
                    .mtu = IBV_MTU_1024,                                                           \
                    .psn = client ? 0x123456 : 0xABCDEF,                                           \
                    .qkey = QKEY,                                                                  \
                    .access = REMOTE_ACCESS,                                                       \
                    .timeout = 17,                                                                 \
                    .retry = 6,                                                                    \
                    .rnr_retry = 7,                                                                \
                    .rnr_timer = 12,                                                               \
                    .reads_out = 16,                                                               \
                    .reads_in = 16,                                                                \
                    __VA_ARGS__})
/* Gives up on a silent peer after a few tens of milliseconds; see specified_timeouts(). */
#define HASTY .timeout = 12, .retry = 2

/* What the peer must know about an end. */
struct card {
    union ibv_gid gid;
    uint32_t qpn, psn, rkey, lid;
    uint64_t address;
};

struct end {
    struct shape shape;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_qp_cap cap;
    struct ibv_mr *mr;
    struct ibv_ah *ah;
    struct rdma_cm_id *id;
    uint8_t *buf;
    struct card peer;
    struct end *older;
};

struct ibv_context *open_device(void);
/* The context that the case's ends share. */
struct ibv_context *device(void);
int gid_index(void);
size_t port_mtu(void);
/* Turns off softverbs' patience with silent peers. Call it before anything else. */
void specified_timeouts(void);
/* Gives this side's device the faults, if `here`. Call it before anything else. (faults.c) */
void inject(bool here, const char *faults);
/* Runs a `softverbs` command on this process alone. (faults.c) */
void command(const char *words);
uint8_t *map_buffer(size_t size);

/* Builds an end: on `id` if there is one, else with its QP in RESET. */
struct end *make_end(struct shape shape, struct rdma_cm_id *id);
#define lone_end(...) make_end(SHAPE(__VA_ARGS__), NULL)
struct card card_of(const struct end *e);
void swap_cards(struct end *e);
/* Aims the client's requests at the server's `mr`; the client passes NULL. */
void advertise(struct end *e, const struct ibv_mr *mr);
/* On InfiniBand the GID is ours, the peer's or a group's, and only a group's path has a GRH. */
struct ibv_ah_attr path_to(union ibv_gid gid);
#define GROUP_LID (has(INFINIBAND) ? 0xC001 : 0)
/* Fills in the step up to `state` (INIT, RTR or RTS) and returns its required mask. */
int step_to(const struct end *e, enum ibv_qp_state state, struct ibv_qp_attr *attr);
/* Takes every step from the QP's state up to `state`. */
void raise_to(struct end *e, enum ibv_qp_state state);
/* A transition that takes no attributes. */
int move_to(struct end *e, enum ibv_qp_state state);
struct ibv_qp_attr query(const struct end *e);
#define state_of(e) (query(e).qp_state)
/* An end that is connected to the peer's and ready to send, as is the peer's. */
struct end *make_pair(struct shape shape);
#define pair(...) make_pair(SHAPE(__VA_ARGS__))
void destroy_qp(struct end *e);
void destroy_ends(void);
/* Destroys the ends, the CM channel and the context. Later calls make new ones. */
void release_all(void);

/* ---- Work and its completion (work.c) ---- */

/* A request for `length` bytes at offset `at` of our buffer and offset `to` of the peer's. */
struct work {
    enum ibv_wr_opcode opcode;
    uint64_t id;
    size_t at, to, length;
    unsigned flags;
    bool unsignalled;
    uint32_t imm;
    uint64_t compare_add, swap;
    /* Replaces the one entry made of `at` and `length`. */
    struct ibv_sge *list;
    int entries;
};

struct ibv_sge span(const struct end *e, size_t at, size_t length);
struct ibv_send_wr request(const struct end *e, struct work work, struct ibv_sge *storage);
int post_work(struct end *e, struct work work);
#define try_post(e, ...) post_work(e, (struct work){.opcode = __VA_ARGS__})
#define post(...) OK(try_post(__VA_ARGS__))
/* Posts a request and waits for its success. */
#define perform(e, ...) (post(e, __VA_ARGS__, .id = 0xD0), sent(e, 0xD0))
/* Posts a request that must be refused, either at once or by its completion. */
void check_refused(WHERE, struct end *e, struct work work);
#define refused(e, ...) check_refused(HERE, e, (struct work){.opcode = __VA_ARGS__})

/* Posts to the end's SRQ if it has one. */
int post_receive_list(struct end *e, uint64_t id, struct ibv_sge *list, int entries);
int try_receive(struct end *e, uint64_t id, size_t at, size_t length);
#define post_receive(...) OK(try_receive(__VA_ARGS__))

struct ibv_wc next_completion(WHERE, struct ibv_cq *cq);
struct ibv_wc expect_completion(WHERE, struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status);
#define send_ends(e, id, status) expect_completion(HERE, (e)->send_cq, id, status)
#define receive_ends(e, id, status) expect_completion(HERE, (e)->recv_cq, id, status)
#define sent(e, id) send_ends(e, id, IBV_WC_SUCCESS)
#define received(e, id) receive_ends(e, id, IBV_WC_SUCCESS)
void check_idle(WHERE, struct ibv_cq *cq);
#define stays_empty(cq) check_idle(HERE, cq)

/* Waits for, checks and acknowledges the next asynchronous event. */
void expect_event(WHERE, struct end *e, enum ibv_event_type type, const void *element);
#define async_event(...) expect_event(HERE, __VA_ARGS__)
#define no_async_event(e) CHECK(!readable((e)->pd->context->async_fd, QUIET_MS))

/* Both sides call it: one verified Send from the client, then one from the server. */
void check_works(WHERE, struct end *e);
#define works(e) check_works(HERE, e)

/* ---- What the process holds (release.c) ---- */

struct holdings {
    unsigned descriptors, threads;
};

struct holdings holdings(void);
/* Checks, without waiting, that the process holds what it did `before`. */
void check_holdings(WHERE, struct holdings before);
#define holds_only(before) check_holdings(HERE, before)

/* ---- Pinned pages (pinning_fixture.c) ---- */

/* A pair that has carried traffic, so that no thread of the device is about to map its peer's memory. */
struct end *settled_pair(size_t size);
/* For the server: fills and registers memory that check_pinned() is to use. */
struct ibv_mr *register_filled(struct end *e, uint8_t *bytes, size_t size);
/* Maps untouched memory where `old` was, which must be free. */
uint8_t *map_in_place(uint8_t *old, size_t size);
/*
 * Both sides call it. Every kind of request must work on the first `size` bytes of the server's
 * region, which is then deregistered. They must show at `same` and not at `other`, if those are given.
 */
void check_pinned(struct end *e, struct ibv_mr *mr, size_t size, const uint8_t *same,
                  const uint8_t *other);

/* ---- rdma_cm (cm_fixture.c) ---- */

/* An event that has been acknowledged, with a copy of its private data. */
struct cm_event {
    struct rdma_cm_event event;
    uint8_t data[256];
    size_t length;
};

#define LOCAL ((struct sockaddr *)&local_address)
#define PARAM(...)                                                                                 \
    (&(struct rdma_conn_param){.responder_resources = 16,                                          \
                               .initiator_depth = 16,                                              \
                               .retry_count = 6,                                                   \
                               .rnr_retry_count = 7,                                               \
                               __VA_ARGS__})

struct rdma_event_channel *cm_channel(void);
void close_cm_channel(void);
struct rdma_cm_id *cm_id(enum rdma_port_space space);
struct cm_event expect_cm_event(WHERE, struct rdma_event_channel *channel,
                                enum rdma_cm_event_type type);
#define cm_event(type) expect_cm_event(HERE, cm_channel(), RDMA_CM_EVENT_##type)
#define no_cm_event() CHECK(!readable(cm_channel()->fd, QUIET_MS))

/* The server binds `id`, listens and tells the client, which resolves a route for its `id`. */
void cm_listen(struct rdma_cm_id *id);
void cm_resolve(struct rdma_cm_id *id);
/* Does whichever of those two is this side's, on a new id. */
struct rdma_cm_id *cm_prepare(enum rdma_port_space space);
/* The client connects `id`; the server takes a request on `id` and accepts it. */
struct end *cm_join(struct rdma_cm_id *id, struct shape shape, struct rdma_conn_param *param);
#define cm_pair(param) cm_join(cm_prepare(RDMA_PS_TCP), SHAPE(), param)
