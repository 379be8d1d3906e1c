/* What a program may do with libibumad. `mads serve` echoes the requests of a vendor's class, and
 * `mads LID` checks the port with that LID, where such a server runs. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/umad.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (printf("line %d: %s (%m)\n", __LINE__, #condition), exit(1)))

enum { SUBNET = 1, SA = 3, PERFORMANCE = 4, VENDOR = 0x31, DIRECTED = 0x81 };
enum { GET = 1, SET = 2, GET_TABLE = 0x12, DELETE = 0x15, RESPONSE = 0x80 };
enum { ROOM = 1 << 20, PATIENCE = 40000, OUI = 0x025356, QKEY = 0x80010000 };
enum { RMPP_KIND = 25, RMPP_FLAGS = 26, VENDOR_DATA = 40, SA_DATA = 56 };

static int fd, agents[256];
static void *umad;
static unsigned char *mad;
static umad_port_t port;

static void put(int at, int len, uint64_t value)
{
    for (; len--; value >>= 8)
        mad[at + len] = value;
}

static uint64_t get(int at, int len)
{
    return len ? get(at, len - 1) << 8 | mad[at + len - 1] : 0;
}

static int enrol(int class, uint64_t methods, unsigned flags)
{
    struct umad_reg_attr attr = {
        .mgmt_class = class,
        .mgmt_class_version = class == SA ? 2 : 1,
        .flags = flags,
        .method_mask = {methods},
        .oui = OUI,
        .rmpp_version = class == SA || class == VENDOR,
    };
    uint32_t agent;
    return umad_register2(fd, &attr, &agent) ? -1 : (agents[class] = agent);
}

static void begin(int lid, int class, int method, int attribute)
{
    static uint32_t transaction;
    memset(umad, 0, umad_size() + 256);
    umad_set_addr(umad, lid, class != SUBNET && class != DIRECTED, 0, QKEY);
    memcpy(mad, (unsigned char[]){1, class, class == SA ? 2 : 1, method}, 4);
    put(8, 8, ++transaction);
    put(16, 2, attribute);
    if (class == VENDOR)
        put(37, 3, OUI);
}

static int receive(void)
{
    int len = ROOM;
    CHECK(umad_recv(fd, umad, &len, PATIENCE) >= 0);
    return len;
}

/* Returns the status of the response. */
static int ask(void)
{
    uint32_t transaction = get(12, 4);
    CHECK(!umad_send(fd, agents[mad[1]], umad, 256, PATIENCE, 0));
    receive();
    CHECK(!umad_status(umad) && mad[3] & RESPONSE && get(12, 4) == transaction);
    return get(4, 2);
}

static int status_of(int lid, int class, int method, int attribute, int at, int value)
{
    begin(lid, class, method, attribute);
    mad[at] = value;
    return ask();
}

static void serve(void)
{
    CHECK(enrol(VENDOR, 1 << GET, 0) >= 0);
    CHECK(enrol(VENDOR, 1 << GET, 0) < 0 && errno == EINVAL);
    puts("serving");
    fflush(stdout);
    CHECK(!fcntl(fd, F_SETFL, 0));
    for (;;) {
        int len = read(fd, umad, ROOM) - umad_size();
        CHECK(len > 0);
        mad[3] |= RESPONSE;
        CHECK(umad_status(umad) || !umad_send(fd, agents[VENDOR], umad, len, 0, 3));
    }
}

static void check_statuses(int lid)
{
    int sm = port.sm_lid;
    for (int to = lid, round = 0; round < 2; to = sm, round++) {
        CHECK(status_of(to, SUBNET, GET, 0x11, 0, 1) == 0);
        CHECK(status_of(to, SUBNET, GET, 0x11, 0, 9) == 0x04);
        CHECK(status_of(to, SUBNET, GET, 0x11, 2, 9) == 0x04);
        CHECK(status_of(to, SUBNET, 0x20, 0x11, 0, 1) == 0x08);
        CHECK(status_of(to, SUBNET, GET, 0x77, 0, 1) == 0x0c);
        CHECK(status_of(to, SUBNET, SET, 0x11, 0, 1) == 0x0c);
        CHECK(status_of(to, SUBNET, GET, 0x15, 23, 99) == 0x1c);
        CHECK(status_of(to, SUBNET, SET, 0x15, 64 + 17, 77) == 0x1c);
        CHECK(status_of(to, PERFORMANCE, GET, 0x12, 2, 9) == 0x04);
        CHECK(status_of(to, PERFORMANCE, GET_TABLE, 0x12, 0, 1) == 0x08);
        CHECK(status_of(to, PERFORMANCE, GET, 0x7777, 0, 1) == 0x0c);
        CHECK(status_of(to, PERFORMANCE, GET, 0x12, 65, 99) == 0x1c);
        CHECK(status_of(to, VENDOR, GET, 0, 39, 0) == 0x0c);
    }
    CHECK(status_of(sm, SA, GET, 0x11, 2, 1) == 0x04);
    CHECK(status_of(sm, SA, 0x20, 0x11, 0, 1) == 0x08);
    CHECK(status_of(sm, SA, GET_TABLE, 0x77, 0, 1) == 0x0c);
    CHECK(status_of(sm, SA, GET, 0x11, 55, 1) == 0x300);
    CHECK(status_of(sm, SA, GET, 0x11, 0, 1) == 0x400);
    CHECK(status_of(sm, SA, SET, 0x38, 0, 1) == 0x600);
    begin(0xffff, DIRECTED, GET, 0x77);
    put(32, 4, 0xffffffff);
    CHECK(ask() == 0x800c);
}

static void check_refusals(void)
{
    int len = ROOM;
    CHECK(umad_recv(fd, umad, &len, 0) == -EAGAIN);
    CHECK(umad_register(fd, 0x60, 1, 0, NULL) < 0 && umad_register(fd, PERFORMANCE, 1, 1, NULL) < 0);
    CHECK(umad_unregister(fd, 31) < 0 && errno == EINVAL);
    begin(port.base_lid, SUBNET, GET, 0x11);
    CHECK(umad_send(fd, 31, umad, 256, 0, 0) < 0 && errno == EINVAL);
    CHECK(umad_send(fd, agents[SUBNET], umad, 24, 0, 0) < 0 && errno == EINVAL);
    CHECK(umad_send(fd, agents[SUBNET], umad, 257, 0, 0) < 0 && errno == EINVAL);
    begin(0xffff, DIRECTED, GET, 0x11);
    put(32, 4, 0xffffffff);
    mad[7] = 1, mad[129] = 9;
    CHECK(umad_send(fd, agents[DIRECTED], umad, 256, 0, 0) < 0 && errno == EINVAL);
    /* No port has this LID. */
    begin(0xbf00, SUBNET, GET, 0x11);
    CHECK(!umad_send(fd, agents[SUBNET], umad, 256, 5, 2));
    CHECK(receive() == 24 && umad_status(umad) == ETIMEDOUT && get(16, 2) == 0x11);
}

static void check_echo(int lid, int len)
{
    begin(lid, VENDOR, GET, 0);
    mad[RMPP_FLAGS] = len != 256;
    for (int at = VENDOR_DATA; at < len; at++)
        mad[at] = at % 251;
    CHECK(!umad_send(fd, agents[VENDOR], umad, len, PATIENCE, 3));
    memset(mad, 0, len);
    int room = 256;
    CHECK(len <= room || (umad_recv(fd, umad, &room, PATIENCE) == -ENOSPC && room == len));
    CHECK(receive() == len && !umad_status(umad) && be16toh(umad_get_mad_addr(umad)->lid) == lid);
    for (int at = VENDOR_DATA; at < len; at++)
        CHECK(mad[at] == at % 251);
}

/* An agent that does its own RMPP gets a table's segments one by one. */
static void check_segments(void)
{
    int usual = agents[SA];
    CHECK(enrol(SA, 0, UMAD_USER_RMPP) >= 0);
    begin(port.sm_lid, SA, GET_TABLE, 0x11);
    CHECK(!ask() && (mad[RMPP_FLAGS] & 7) == 3 && get(28, 4) == 1);
    mad[3] = GET_TABLE, mad[RMPP_KIND] = 2, mad[RMPP_FLAGS] = 1;
    put(32, 4, 2);
    CHECK(!umad_send(fd, agents[SA], umad, 256, 0, 0));
    CHECK(receive() == 256 && get(28, 4) == 2);
    CHECK(!umad_unregister(fd, agents[SA]));
    agents[SA] = usual;
}

static int about_group(int method)
{
    begin(port.sm_lid, SA, method, 0x38);
    put(48, 8, 0x130c7);
    put(SA_DATA, 8, 0xff12000000000000);
    put(SA_DATA + 8, 8, 0x77);
    memcpy(mad + SA_DATA + 16, (__be64[]){port.gid_prefix, port.port_guid}, 16);
    put(SA_DATA + 40, 2, 0xffff);
    mad[SA_DATA + 48] = 1;
    return ask();
}

static int about_service(int method, int components)
{
    begin(port.sm_lid, SA, method, 0x31);
    put(48, 8, components);
    put(SA_DATA, 8, 0x1234);
    memcpy(mad + SA_DATA + 8, (__be64[]){port.gid_prefix, port.port_guid}, 16);
    put(SA_DATA + 24, 2, 0xffff);
    strcpy((char *)mad + SA_DATA + 48, method == SET ? "a service" : "");
    return ask();
}

static void check_records(void)
{
    CHECK(about_group(GET) == 0x300 && !about_group(SET) && get(SA_DATA + 36, 2) >= 0xc000);
    CHECK(!about_group(GET) && !about_group(DELETE) && about_group(DELETE) == 0x200);
    CHECK(!about_service(SET, 0x47) && !about_service(GET, 1));
    CHECK(!strcmp((char *)mad + SA_DATA + 48, "a service"));
    CHECK(!about_service(DELETE, 7) && about_service(GET, 1) == 0x300);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 && !umad_get_port(NULL, 0, &port) && (fd = umad_open_port(NULL, 0)) >= 0);
    CHECK((umad = umad_alloc(1, umad_size() + ROOM)));
    mad = umad_get_mad(umad);
    if (!strcmp(argv[1], "serve"))
        serve();
    int lid = strtol(argv[1], NULL, 0), status;
    for (const int *class = (int[]){SUBNET, DIRECTED, SA, PERFORMANCE, VENDOR, 0}; *class; class++)
        CHECK(enrol(*class, 0, 0) >= 0);
    check_statuses(lid);
    check_refusals();
    for (const int *len = (int[]){40, 41, 256, 257, 472, 300000, 0}; *len; len++)
        check_echo(lid, *len);
    check_segments();
    check_records();
    /* A child shares the agents, and its end does not take them away. */
    if (!fork())
        check_echo(lid, 1000), exit(0);
    CHECK(wait(&status) > 0 && !status);
    CHECK(status_of(lid, SUBNET, GET, 0x11, 0, 1) == 0);
    /* Closing frees the methods at once. */
    for (int round = 0; round < 3; round++)
        CHECK(enrol(0x09, ~0, 0) >= 0 && !umad_close_port(fd) && (fd = umad_open_port(NULL, 0)) >= 0);
    return 0;
}
