/*
 * RoCEv2 packets that no device would send. The client opens no device: it plays the server's
 * peer from a plain UDP socket, with its own encoder.
 */
#include "suite.h"

#include <netinet/ip.h>
#include <netinet/udp.h>

enum { ROCE_PORT = 4791, OUR_QPN = 0x123, OUR_PSN = 0x4000, BTH_SIZE = 12 };
enum {
    SEND_MIDDLE = 0x01,
    WRITE_ONLY = 0x0A,
    READ_REQUEST = 0x0C,
    READ_RESPONSE_ONLY = 0x10,
    ACK = 0x11,
    ATOMIC_ACK = 0x12,
    FETCH_ADD = 0x14,
    UC_WRITE_ONLY = 0x2A,
    UD_SEND = 0x64,
    CNP = 0x81
};
enum { NO_NAK = 0x00, SEQUENCE_NAK = 0x60, INVALID_REQUEST_NAK = 0x61, ACCESS_NAK = 0x62 };

/* From the BTH up to, but without, the ICRC. */
struct packet {
    uint8_t bytes[1200];
    size_t length;
};

static int udp;
static struct card target;

static void put(struct packet *packet, uint64_t value, size_t size)
{
    while (size--)
        packet->bytes[packet->length++] = value >> 8 * size;
}

static uint64_t get(const struct packet *packet, size_t at, size_t size)
{
    uint64_t value = 0;
    REPEAT(i, size)
        value = value << 8 | packet->bytes[at + i];
    return value;
}

static uint32_t add_to_crc(uint32_t crc, const void *bytes, size_t length)
{
    REPEAT(i, length) {
        crc ^= ((const uint8_t *)bytes)[i];
        REPEAT(bit, 8)
            crc = crc >> 1 ^ (crc & 1) * 0xEDB88320;
    }
    return crc;
}

/* Fields that a router may change count as all ones. Our socket sends ID 0 with DF. */
static uint32_t icrc(struct packet packet)
{
    const size_t size = sizeof(struct udphdr) + packet.length + 4;
    struct {
        struct iphdr ip;
        struct udphdr udp;
    } headers = {
        .ip = {.version = 4,
               .ihl = 5,
               .tos = 0xFF,
               .tot_len = htons(20 + size),
               .frag_off = htons(IP_DF),
               .ttl = 0xFF,
               .protocol = IPPROTO_UDP,
               .check = 0xFFFF,
               .saddr = ((struct sockaddr_in *)&local_address)->sin_addr.s_addr,
               .daddr = ((struct sockaddr_in *)&peer_address)->sin_addr.s_addr},
        .udp = {.source = htons(ROCE_PORT),
                .dest = htons(ROCE_PORT),
                .len = htons(size),
                .check = 0xFFFF},
    };
    packet.bytes[4] = 0xFF;
    uint32_t crc = add_to_crc(~0u, &(uint64_t){UINT64_MAX}, 8);
    crc = add_to_crc(crc, &headers, sizeof headers);
    return ~add_to_crc(crc, packet.bytes, packet.length);
}

static struct sockaddr_in on_roce_port(const struct sockaddr_storage *host)
{
    struct sockaddr_in address;
    memcpy(&address, host, sizeof address);
    address.sin_port = htons(ROCE_PORT);
    return address;
}

static struct packet sealed(struct packet packet)
{
    put(&packet, __builtin_bswap32(icrc(packet)), 4);
    return packet;
}

static void send_raw(struct packet packet)
{
    struct sockaddr_in to = on_roce_port(&peer_address);
    EQ(sendto(udp, packet.bytes, packet.length, 0, (void *)&to, sizeof to), packet.length);
}

#define send_packet(packet) send_raw(sealed(packet))

static struct packet next_packet(void)
{
    struct packet packet;
    CHECK(readable(udp, TIME_LIMIT * 1000));
    packet.length = recv(udp, packet.bytes, sizeof packet.bytes, 0);
    EQ(get(&packet, 5, 3), OUR_QPN);
    return packet;
}

static struct packet expect_answer(uint8_t opcode, uint8_t syndrome, uint32_t psn)
{
    struct packet packet = next_packet();
    uint8_t seen = packet.bytes[BTH_SIZE];
    EQ(packet.bytes[0], opcode);
    EQ(seen < 0x20 ? NO_NAK : seen, syndrome); /* an ACK's low bits are credits */
    EQ(get(&packet, 9, 3), psn);
    return packet;
}

static struct packet bth(uint8_t opcode, uint32_t psn)
{
    struct packet packet = {0};
    put(&packet, opcode, 1);
    put(&packet, 0x40FFFF00, 4); /* migrated, the default P_Key */
    put(&packet, target.qpn, 3);
    put(&packet, 0x80, 1); /* acknowledge */
    put(&packet, psn, 3);
    return packet;
}

static struct packet aimed(uint8_t opcode, uint32_t psn, size_t to)
{
    struct packet packet = bth(opcode, psn);
    put(&packet, target.address + to, 8);
    put(&packet, target.rkey, 4);
    return packet;
}

/* A Write of eight equal bytes, whose header claims `length`. */
static struct packet write_of(uint32_t psn, size_t to, uint32_t length, uint8_t value)
{
    struct packet packet = aimed(WRITE_ONLY, psn, to);
    put(&packet, length, 4);
    put(&packet, 0x0101010101010101 * value, 8);
    return packet;
}

/* The server gets an end that is connected to the client's socket; the client gets NULL. */
static struct end *connect_to_socket(void)
{
    struct end *e = NULL;
    if (server) {
        e = lone_end();
        e->peer.qpn = OUR_QPN;
        e->peer.psn = OUR_PSN;
        memcpy(e->peer.gid.raw + 12, &((struct sockaddr_in *)&peer_address)->sin_addr, 4);
        raise_to(e, IBV_QPS_RTS);
        target = card_of(e);
    } else if (!udp) {
        struct sockaddr_in address = on_roce_port(&local_address);
        udp = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        OK(setsockopt(udp, IPPROTO_IP, IP_MTU_DISCOVER, &(int){IP_PMTUDISC_DO}, sizeof(int)));
        OK(bind(udp, (void *)&address, sizeof address));
    }
    server ? TELL(target) : HEAR(target);
    return e;
}

/* Whatever was sent so far has left the expected PSN alone, and memory beyond the first word. */
static void check_unharmed(struct end *e, uint32_t psn)
{
    if (client) {
        CHECK(!readable(udp, QUIET_MS));
        send_packet(write_of(psn, 0, 8, 1));
        expect_answer(ACK, NO_NAK, psn);
    }
    barrier();
    if (server) {
        UNIFORM(e->buf, 8, 1);
        PRISTINE(e->buf + 8, e->shape.size - 8);
    }
}

CASE(damaged_packets_are_dropped, WIRE)
{
    struct end *e = connect_to_socket();
    if (client) {
        const struct packet good = sealed(write_of(OUR_PSN, 64, 8, 2));
        REPEAT(i, good.length) {
            struct packet cut = good, flipped = good;
            cut.length = i;
            send_raw(cut);
            flipped.bytes[i] ^= 0x10;
            if (i != 4) /* which the ICRC does not cover */
                send_raw(flipped);
        }
    }
    check_unharmed(e, OUR_PSN);
}

CASE(misaddressed_packets_are_dropped, WIRE)
{
    static const struct {
        size_t at;
        uint8_t flip;
    } changes[] = {
        {0, WRITE_ONLY ^ UC_WRITE_ONLY},
        {0, WRITE_ONLY ^ UD_SEND},
        {1, 0x01}, /* version */
        {3, 0x01}, /* P_Key */
        {5, 0x55}, /* the QP number, at each end */
        {7, 0x01},
    };
    struct end *e = connect_to_socket();
    REPEAT(i, client ? COUNT(changes) : 0) {
        struct packet packet = write_of(OUR_PSN, 64, 8, 2);
        packet.bytes[changes[i].at] ^= changes[i].flip;
        send_packet(packet);
    }
    check_unharmed(e, OUR_PSN);
}

CASE(early_packets_draw_one_nak, WIRE)
{
    struct end *e = connect_to_socket();
    if (client) {
        REPEAT(i, 3)
            send_packet(write_of(OUR_PSN + 1 + i, 64, 8, 2));
        /* Only a softverbs peer may see a reserved bit set. */
        EQ(expect_answer(ACK, SEQUENCE_NAK, OUR_PSN).bytes[8], 0);
    }
    check_unharmed(e, OUR_PSN);
}

CASE(a_duplicate_write_is_acknowledged_but_not_executed, WIRE)
{
    struct end *e = connect_to_socket();
    if (client) {
        REPEAT(i, 2) {
            send_packet(write_of(OUR_PSN + i, 0, 8, 2));
            expect_answer(ACK, NO_NAK, OUR_PSN + i);
        }
        send_packet(write_of(OUR_PSN, 64, 8, 2));
        expect_answer(ACK, NO_NAK, OUR_PSN + 1);
    }
    check_unharmed(e, OUR_PSN + 2);
}

CASE(a_duplicate_atomic_repeats_its_result, WIRE)
{
    struct end *e = connect_to_socket();
    REPEAT(i, client ? 2 : 0) {
        struct packet add = aimed(FETCH_ADD, OUR_PSN, 0);
        put(&add, 6, 8);
        put(&add, 0, 8);
        send_packet(add);
        struct packet answer = expect_answer(ATOMIC_ACK, NO_NAK, OUR_PSN);
        EQ(get(&answer, BTH_SIZE + 4, 8), UINT64_MAX);
    }
    barrier();
    if (server)
        EQ(*(uint64_t *)e->buf, 5);
}

static void check_invalid(struct end *e, struct packet packet, enum ibv_event_type event)
{
    if (client) {
        send_packet(packet);
        expect_answer(ACK, INVALID_REQUEST_NAK, OUR_PSN);
    } else {
        async_event(e, event, e->qp);
        EQ(state_of(e), IBV_QPS_ERR);
    }
}

/* The server must not keep answering Reads of a key that has died since it first did. */
CASE(a_duplicate_read_checks_its_key_again, WIRE)
{
    struct end *e = connect_to_socket();
    struct packet read = aimed(READ_REQUEST, OUR_PSN, 0);
    put(&read, 8, 4);
    REPEAT(i, client ? 2 : 0) {
        send_packet(read);
        expect_answer(READ_RESPONSE_ONLY, NO_NAK, OUR_PSN);
    }
    barrier();
    if (server) {
        OK(ibv_dereg_mr(e->mr));
        e->mr = NULL;
    }
    barrier();
    if (client) {
        send_packet(read);
        expect_answer(ACK, ACCESS_NAK, OUR_PSN);
    }
}

CASE(a_middle_packet_cannot_start_a_message, WIRE)
{
    struct end *e = connect_to_socket();
    struct packet middle = bth(SEND_MIDDLE, OUR_PSN);
    middle.length += 1024;
    check_invalid(e, middle, IBV_EVENT_QP_REQ_ERR);
}

CASE(a_write_must_have_the_length_that_it_claims, WIRE)
{
    for (uint32_t claim = 4; claim <= 16; claim *= 4) {
        struct end *e = connect_to_socket();
        check_invalid(e, write_of(OUR_PSN, 0, claim, 2), IBV_EVENT_QP_ACCESS_ERR);
        if (server)
            PRISTINE(e->buf + claim, 64);
    }
}

CASE(a_response_of_the_wrong_kind_fails_the_request, WIRE)
{
    struct end *e = connect_to_socket();
    if (server) {
        post(e, IBV_WR_RDMA_READ, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_BAD_RESP_ERR);
        PRISTINE(e->buf, 8);
        return;
    }
    struct packet read = next_packet(), answer = bth(ATOMIC_ACK, target.psn);
    EQ(read.bytes[0], READ_REQUEST);
    EQ(get(&read, 9, 3), target.psn);
    put(&answer, 0x1F000001, 4);
    put(&answer, 0, 8);
    send_packet(answer);
}

CASE(a_marked_request_draws_a_congestion_notification, WIRE)
{
    struct end *e = connect_to_socket();
    if (client) {
        OK(setsockopt(udp, IPPROTO_IP, IP_TOS, &(int){IPTOS_ECN_CE}, sizeof(int)));
        send_packet(write_of(OUR_PSN, 0, 8, 2));
        struct packet first = next_packet(), second = next_packet();
        struct packet notification = first.bytes[0] == CNP ? first : second;
        EQ(first.bytes[0] + second.bytes[0], CNP + ACK);
        EQ(notification.length, BTH_SIZE + 16 + 4);
        EQ(notification.bytes[4], 0x40); /* BECN */
        OK(setsockopt(udp, IPPROTO_IP, IP_TOS, &(int){0}, sizeof(int)));
    }
    check_unharmed(e, OUR_PSN + 1);
}

/* Every opcode with every short length, under a good ICRC but never a good key. */
CASE(nonsense_touches_no_memory, WIRE)
{
    for (unsigned opcode = 0; opcode < 256; opcode += opcode < 0x20 ? 1 : 7) {
        doing("opcode %#x", opcode);
        struct end *e = connect_to_socket();
        target.rkey ^= 1;
        for (size_t length = BTH_SIZE; client && length <= 48; length += 4) {
            struct packet packet = aimed(opcode, OUR_PSN, 0);
            put(&packet, 8, 4);
            packet.length = length;
            send_packet(packet);
        }
        barrier();
        if (server)
            PRISTINE(e->buf, e->shape.size);
    }
    struct end *e = connect_to_socket();
    char answer;
    while (client && readable(udp, 4 * QUIET_MS))
        recv(udp, &answer, 1, 0);
    check_unharmed(e, OUR_PSN);
}
