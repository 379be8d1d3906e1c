/* Sends, Writes and Reads that succeed. */
#include "suite.h"

#define GUARD 64

static enum ibv_wc_opcode completion_of(enum ibv_wr_opcode opcode)
{
    switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM: return IBV_WC_SEND;
    case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
    default: return IBV_WC_RDMA_WRITE;
    }
}

/* Moves `length` bytes from offset `from` to offset `to`, checking all that either side sees. */
static void transfer(struct end *e, enum ibv_wr_opcode opcode, size_t from, size_t to,
                     size_t length, unsigned flags)
{
    const bool read = opcode == IBV_WR_RDMA_READ, source = read ? server : client;
    const bool send = completion_of(opcode) == IBV_WC_SEND;
    const bool imm = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    const unsigned seed = length + from;
    doing("opcode %d, %zu bytes from offset %zu to %zu", opcode, length, from, to);
    if (source)
        fill(e->buf + from, length, seed);
    else
        memset(e->buf, UNTOUCHED, to + length + GUARD);
    if (server && (send || imm))
        post_receive(e, 7, to, send ? length + length % 2 * GUARD : 0);
    barrier();
    if (client) {
        struct ibv_wc wc = perform(e, opcode, .at = read ? to : from, .to = read ? from : to,
                                   .length = length, .flags = flags, .imm = 0x01020304 + seed);
        EQ(wc.opcode, completion_of(opcode));
        EQ(wc.qp_num, e->qp->qp_num);
        CHECK(!read || wc.byte_len == length);
        if (has(IWARP) && !read) /* there a Write completes early, and a Read proves its placement */
            perform(e, IBV_WR_RDMA_READ);
    } else if (send || imm) {
        struct ibv_wc wc = received(e, 7);
        EQ(wc.opcode, send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
        EQ(wc.byte_len, length);
        EQ(wc.qp_num, e->qp->qp_num);
        EQ(wc.wc_flags & IBV_WC_WITH_IMM, imm ? IBV_WC_WITH_IMM : 0);
        CHECK(!imm || ntohl(wc.imm_data) == 0x01020304 + seed);
    }
    barrier();
    if (!source) {
        PRISTINE(e->buf, to);
        FILLED(e->buf + to, length, seed);
        PRISTINE(e->buf + to + length, GUARD);
    }
}

/* Each power of two, with its neighbours: any MTU, slot or threshold is likely to be one. */
static void sweep(enum ibv_qp_type type, enum ibv_wr_opcode opcode)
{
    /* Nothing resends what an unreliable burst loses, and emulated peers are slow. */
    size_t most = type == IBV_QPT_UC ? 32 * KIB : has(EXACT) ? 4 * MIB : 256 * KIB;
    struct end *e = pair(.type = type, .size = most + 4 * KIB);
    for (size_t size = 1; size <= most; size *= size < 64 * KIB ? 2 : 4)
        for (size_t length = size - 1; length <= size + 1; length++)
            transfer(e, opcode, length % 5, length % 11, length, 0);
}

CASE(send_sizes, ANY) { sweep(IBV_QPT_RC, IBV_WR_SEND); }
CASE(send_with_immediate_sizes, SEND_IMM) { sweep(IBV_QPT_RC, IBV_WR_SEND_WITH_IMM); }
CASE(write_sizes, ANY) { sweep(IBV_QPT_RC, IBV_WR_RDMA_WRITE); }
CASE(write_with_immediate_sizes, WRITE_IMM) { sweep(IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM); }
CASE(read_sizes, ANY) { sweep(IBV_QPT_RC, IBV_WR_RDMA_READ); }
CASE(uc_send_sizes, UC) { sweep(IBV_QPT_UC, IBV_WR_SEND); }
CASE(uc_send_with_immediate_sizes, UC) { sweep(IBV_QPT_UC, IBV_WR_SEND_WITH_IMM); }
CASE(uc_write_with_immediate_sizes, UC) { sweep(IBV_QPT_UC, IBV_WR_RDMA_WRITE_WITH_IMM); }

static const enum ibv_wr_opcode basics[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};

CASE(every_alignment, ANY)
{
    struct end *e = pair();
    EACH(opcode, basics)
        REPEAT(from, 8)
            REPEAT(to, 8)
                transfer(e, *opcode, from, to, 1 + (from * 8 + to) * 37 % 50, 0);
}

CASE(every_path_mtu, MANUAL)
{
    for (enum ibv_mtu mtu = IBV_MTU_256; (size_t)128 << mtu <= port_mtu(); mtu++) {
        struct end *e = pair(.mtu = mtu);
        EACH(opcode, basics)
            REPEAT(i, 3)
                transfer(e, *opcode, 0, 0, (3 * 128 << mtu) - 1 + i, 0);
    }
}

CASE(over_ipv6, IPV6)
{
    use_ipv6();
    struct end *e = pair();
    EACH(opcode, basics)
        transfer(e, *opcode, 0, 0, 20000, 0);
}

CASE(psns_wrap_within_a_message, MANUAL)
{
    EACH(opcode, basics) {
        struct end *e = pair(.psn = 0xFFFFFD);
        transfer(e, *opcode, 0, 0, 10000, 0);
        works(e);
    }
}

CASE(inline_sizes, ANY)
{
    struct end *e = pair(.inline_size = 200);
    for (size_t length = 0; length <= 200; length += 25) {
        transfer(e, IBV_WR_SEND, 1, 2, length, IBV_SEND_INLINE);
        transfer(e, IBV_WR_RDMA_WRITE, 3, 4, length, IBV_SEND_INLINE);
    }
    EQ(try_post(e, IBV_WR_SEND, .length = e->cap.max_inline_data + 1, .flags = IBV_SEND_INLINE),
       EINVAL);
}

CASE(inline_data_is_taken_at_posting_and_needs_no_key, RNR)
{
    struct end *e = pair();
    if (client) {
        uint8_t bytes[60];
        struct ibv_sge list[] = {{(uintptr_t)bytes, 7, 0}, {(uintptr_t)bytes + 7, 53, 0xBAD}};
        fill(bytes, sizeof bytes, 1);
        post(e, IBV_WR_SEND, .id = 1, .list = list, .entries = 2, .flags = IBV_SEND_INLINE);
        explicit_bzero(bytes, sizeof bytes);
        barrier();
        sent(e, 1);
    } else {
        barrier();
        post_receive(e, 1, 0, 100);
        EQ(received(e, 1).byte_len, 60);
        FILLED(e->buf, 60, 1);
    }
}

/* UCX sends its short messages so. */
CASE(inline_data_in_two_entries_is_joined_at_every_length, SHM)
{
    struct end *e = pair(.inline_size = 64);
    for (uint32_t length = 0; length <= 55; length++) {
        if (!client)
            post_receive(e, 1, 0, 100);
        barrier();
        if (client) {
            uint8_t bytes[64];
            struct ibv_sge list[] = {{(uintptr_t)bytes, 9, 0}, {(uintptr_t)bytes + 9, length, 0}};
            fill(bytes, 9 + length, length);
            perform(e, IBV_WR_SEND, .list = list, .entries = 2, .flags = IBV_SEND_INLINE);
        } else {
            EQ(received(e, 1).byte_len, 9 + length);
            FILLED(e->buf, 9 + length, length);
        }
    }
}

/* Entries that run backwards through the buffer with gaps between, `unit` being a scale. */
static size_t scatter(struct end *e, size_t unit, struct ibv_sge list[4])
{
    const size_t ours[] = {3 * unit + 1, 1, unit - 5, 2 * unit + 3};
    size_t at = 7 * unit;
    REPEAT(i, 4) {
        size_t length = ours[client ? i : 3 - i];
        at -= length + 3;
        list[i] = span(e, at, length);
    }
    return 6 * unit;
}

/* Copies between the entries and one flat buffer. */
static void flatten(struct ibv_sge list[4], uint8_t *flat, bool gather)
{
    REPEAT(i, 4) {
        uint8_t *entry = (uint8_t *)list[i].addr;
        memcpy(gather ? flat : entry, gather ? entry : flat, list[i].length);
        PRISTINE(entry + list[i].length, 3);
        flat += list[i].length;
    }
}

static void scatter_and_gather(enum ibv_wr_opcode opcode, size_t unit)
{
    struct end *e = pair(.size = 14 * unit);
    struct ibv_sge list[4];
    const size_t length = scatter(e, unit, list);
    const bool source = opcode == IBV_WR_RDMA_READ ? server : client;
    const bool scattered = client || opcode == IBV_WR_SEND;
    uint8_t *flat = e->buf + 8 * unit;
    doing("opcode %d, %zu bytes", opcode, length);
    if (source)
        fill(flat, length, 1);
    if (source && scattered)
        flatten(list, flat, false);
    if (server)
        OK(post_receive_list(e, 1, list, 4));
    barrier();
    if (client) {
        perform(e, opcode, .list = list, .entries = 4, .to = 8 * unit);
        if (opcode != IBV_WR_SEND)
            perform(e, IBV_WR_SEND);
    } else {
        EQ(received(e, 1).byte_len, scattered ? length : 0);
    }
    if (scattered)
        flatten(list, flat, true);
    FILLED(flat, length, 1);
}

static void scatter_at_each_scale(enum ibv_wr_opcode opcode)
{
    for (size_t unit = 20; unit <= 50000; unit *= 50)
        scatter_and_gather(opcode, unit);
}

CASE(send_gathers_and_scatters, ANY) { scatter_at_each_scale(IBV_WR_SEND); }
CASE(write_gathers, ANY) { scatter_at_each_scale(IBV_WR_RDMA_WRITE); }
CASE(read_scatters, MANUAL) { scatter_at_each_scale(IBV_WR_RDMA_READ); }

CASE(empty_writes_and_reads_need_no_key, ANY)
{
    struct end *e = pair();
    e->peer.rkey = 0;
    e->peer.address = 0;
    if (client) {
        perform(e, IBV_WR_RDMA_WRITE);
        perform(e, IBV_WR_RDMA_READ);
    }
    works(e);
}

CASE(a_region_is_usable_to_its_last_byte_at_any_iova, ANY)
{
    const uint64_t iova = 0x5000001003;
    struct end *e = pair();
    struct ibv_mr *mr = MADE(ibv_reg_mr_iova(e->pd, e->buf + 3, 9000, iova, FULL_ACCESS));
    advertise(e, mr);
    e->peer.address = iova;
    if (client) {
        fill(e->buf + 3, 9000, 1);
        struct ibv_sge whole = {iova, 9000, mr->lkey};
        perform(e, IBV_WR_RDMA_WRITE, .list = &whole, .entries = 1);
    }
    works(e);
    FILLED(e->buf + 3, 9000, 1);
    OK(ibv_dereg_mr(mr));
}

CASE(a_source_needs_no_write_access, ANY)
{
    static const char text[] = "in a read-only segment";
    struct end *e = pair();
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, (void *)text, sizeof text, IBV_ACCESS_REMOTE_READ));
    post_receive(e, 1, 0, sizeof text);
    barrier();
    advertise(e, mr);
    if (client) {
        struct ibv_sge sge = {(uintptr_t)text, sizeof text, mr->lkey};
        perform(e, IBV_WR_SEND, .list = &sge, .entries = 1);
        perform(e, IBV_WR_RDMA_READ, .length = sizeof text);
    } else {
        received(e, 1);
    }
    OK(memcmp(e->buf, text, sizeof text));
    barrier();
    OK(ibv_dereg_mr(mr));
}
