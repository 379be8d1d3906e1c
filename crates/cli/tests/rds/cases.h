/* Cases for AF_RDS, which run alike on softverbs and on the kernel. See main.c. */

#include <arpa/inet.h>
#include <linux/rds.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../programs/check.h"

#define MIB (1 << 20)
#define FAILS(call, code) CHECK((call) == -1 && errno == (code))
#define ADDRESS(pointer) ((uint64_t)(uintptr_t)(pointer))
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }           \
    static void name(void)

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* What one recvmsg has given. */
struct arrival {
    ssize_t len;
    union address from;
    rds_rdma_cookie_t cookie;
    uint64_t uncongested;
    bool is_notification;
    struct rds_rdma_notify notification;
};

extern bool client;
/* Whether the server is softverbs, and so keeps promises that Linux does not make. */
extern bool exact;
extern long count;
/* A case's socket, bound to PORT of this side, and the other side's address. */
extern int sock;
extern uint16_t port;
extern union address peer;

void add_case(const char *name, void (*run)(void));
/* Waits until the other side has come to the same point. */
void meet(void);
uint64_t swap_number(uint64_t ours);
double now(void);

union address here(uint16_t port);
union address there(uint16_t port);
int open_at(uint16_t port);
void set_int(int fd, int level, int name, int value);
int get_int(int fd, int level, int name);
bool is_ready(int fd, short events, int millis);

void fill(void *data, size_t len, unsigned seed);
bool holds(const void *data, size_t len, unsigned seed);
ssize_t send_to(int fd, union address to, const void *data, size_t len, int flags);
/* Sends a text to the peer, with one control message. */
ssize_t send_with(const char *text, int type, const void *control, size_t len);
struct arrival receive(int fd, void *into, size_t room);
void expect_text(int fd, const char *text);
uint64_t counter(const char *name);
