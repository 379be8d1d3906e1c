/* UC and UD, which drop what RC would refuse. */
#include "suite.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>

/* Whatever the client has posted is followed by a Send, which must be the first to arrive. */
static void check_dropped(struct end *e)
{
    const size_t header = e->shape.type == IBV_QPT_UD ? GRH_SIZE : 0;
    if (client) {
        perform(e, IBV_WR_SEND, .length = 3);
    } else {
        EQ(received(e, 1).byte_len, header + 3);
        EQ(state_of(e), IBV_QPS_RTS);
    }
}

static struct end *with_a_receive(enum ibv_qp_type type)
{
    struct end *e = pair(.type = type);
    if (server)
        post_receive(e, 1, 16 * KIB, 8 * KIB);
    barrier();
    return e;
}

CASE(uc_write, UC)
{
    struct end *e = with_a_receive(IBV_QPT_UC);
    if (client) {
        fill(e->buf, 5000, 1);
        EQ(perform(e, IBV_WR_RDMA_WRITE, .length = 5000).opcode, IBV_WC_RDMA_WRITE);
    }
    check_dropped(e);
    FILLED(e->buf, 5000, 1);
}

CASE(uc_drops_a_write_with_a_wrong_rkey, UC | EXACT)
{
    struct end *e = with_a_receive(IBV_QPT_UC);
    if (client) {
        e->peer.rkey ^= 1;
        fill(e->buf, 5000, 1);
        perform(e, IBV_WR_RDMA_WRITE, .length = 5000);
        perform(e, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 8);
    }
    check_dropped(e);
    if (server)
        PRISTINE(e->buf, 5000);
}

CASE(uc_accepts_a_message_at_any_psn, UC)
{
    struct end *e = lone_end(.type = IBV_QPT_UC);
    swap_cards(e);
    e->peer.psn += 12345;
    raise_to(e, IBV_QPS_RTS);
    works(e);
}

static void check_needs_a_receive(enum ibv_qp_type type)
{
    struct end *e = pair(.type = type), *witness = pair();
    if (client)
        perform(e, IBV_WR_SEND, .length = 100);
    works(witness);
    stays_empty(e->recv_cq);
    post_receive(e, 1, 0, 1000);
    barrier();
    check_dropped(e);
}

CASE(uc_drops_a_send_without_a_receive, UC) { check_needs_a_receive(IBV_QPT_UC); }
CASE(ud_drops_a_send_without_a_receive, UD) { check_needs_a_receive(IBV_QPT_UD); }

static void check_needs_no_peer(enum ibv_qp_type type)
{
    struct end *e = pair(.type = type);
    if (server)
        destroy_qp(e);
    barrier();
    REPEAT(i, client ? 100 : 0)
        perform(e, IBV_WR_SEND, .length = 1000);
}

CASE(uc_sends_complete_without_a_peer, UC) { check_needs_no_peer(IBV_QPT_UC); }
CASE(ud_sends_complete_without_a_peer, UD) { check_needs_no_peer(IBV_QPT_UD); }

CASE(operations_that_the_type_lacks_are_refused, SOLO | UC | UD | EXACT)
{
    const struct {
        enum ibv_qp_type type;
        enum ibv_wr_opcode opcode;
    } lacking[] = {
        {IBV_QPT_UC, IBV_WR_RDMA_READ},
        {IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD},
        {IBV_QPT_UD, IBV_WR_RDMA_READ},
        {IBV_QPT_UD, IBV_WR_RDMA_WRITE},
    };
    EACH(row, lacking) {
        struct end *e = lone_end(.type = row->type);
        raise_to(e, IBV_QPS_RTS);
        refused(e, row->opcode, .length = 8);
    }
}

static void check_send_queue_error(enum ibv_qp_type type)
{
    struct end *e = pair(.type = type);
    if (client) {
        struct ibv_sge sge = span(e, 0, 8);
        sge.lkey ^= 1;
        post_receive(e, 1, 0, 100);
        post(e, IBV_WR_SEND, .id = 1, .list = &sge, .entries = 1);
        post(e, IBV_WR_SEND, .id = 2);
        send_ends(e, 1, IBV_WC_LOC_PROT_ERR);
        send_ends(e, 2, IBV_WC_WR_FLUSH_ERR);
        EQ(state_of(e), IBV_QPS_SQE);
        barrier();
        received(e, 1);
        OK(move_to(e, IBV_QPS_RTS));
    } else {
        barrier();
        perform(e, IBV_WR_SEND, .length = 8);
    }
    works(e);
}

CASE(uc_recovers_from_a_send_queue_error, UC | EXACT) { check_send_queue_error(IBV_QPT_UC); }
CASE(ud_recovers_from_a_send_queue_error, UD | EXACT) { check_send_queue_error(IBV_QPT_UD); }

CASE(ud_sizes_up_to_the_mtu, UD)
{
    struct end *e = pair(.type = IBV_QPT_UD);
    const size_t lengths[] = {0, 1, 2, 3, 4, 63, 255, port_mtu() - 1, port_mtu()};
    EACH(length, lengths) {
        const bool imm = *length % 2;
        doing("%zu bytes", *length);
        /* The header is split between two entries. */
        struct ibv_sge list[] = {span(e, 0, 25), span(e, 25, GRH_SIZE - 25 + *length)};
        if (server)
            OK(post_receive_list(e, 1, list, 2));
        barrier();
        if (client) {
            fill(e->buf, *length, *length);
            perform(e, imm ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, .length = *length, .imm = 42,
                    .flags = *length < 64 ? IBV_SEND_INLINE : 0);
            continue;
        }
        struct ibv_wc wc = received(e, 1);
        EQ(wc.opcode, IBV_WC_RECV);
        EQ(wc.byte_len, GRH_SIZE + *length);
        EQ(wc.src_qp, e->peer.qpn);
        EQ(wc.wc_flags & IBV_WC_GRH, has(ROCE) ? IBV_WC_GRH : 0);
        EQ(wc.wc_flags & IBV_WC_WITH_IMM, imm ? IBV_WC_WITH_IMM : 0);
        CHECK(!imm || ntohl(wc.imm_data) == 42);
        FILLED(e->buf + GRH_SIZE, *length, *length);
        PRISTINE(e->buf + GRH_SIZE + *length, 8);
    }
}

/* UDP, BTH, DETH, 100 bytes and the ICRC. */
#define DATAGRAM_SIZE (8 + 12 + 8 + 100 + 4)

static void check_ipv4_header(const struct end *e)
{
    const struct iphdr *ip = (struct iphdr *)(e->buf + GRH_SIZE - sizeof *ip);
    CHECK(ip->version == 4 && ip->ihl == 5 && ip->protocol == IPPROTO_UDP);
    EQ(ip->tos, 0x28);
    CHECK(ip->ttl == 33 || !has(EXACT));
    EQ(ntohs(ip->tot_len), sizeof *ip + DATAGRAM_SIZE);
    EQ(ip->saddr, ((struct sockaddr_in *)&peer_address)->sin_addr.s_addr);
    EQ(ip->daddr, ((struct sockaddr_in *)&local_address)->sin_addr.s_addr);
    unsigned sum = 0;
    REPEAT(i, sizeof *ip / 2)
        sum += ((const uint16_t *)ip)[i];
    EQ(sum % 0xFFFF, 0);
}

static void check_ipv6_header(const struct end *e)
{
    const struct ip6_hdr *ip = (struct ip6_hdr *)e->buf;
    EQ(ntohl(ip->ip6_flow) >> 20, 0x628);
    EQ(ip->ip6_nxt, IPPROTO_UDP);
    CHECK(ip->ip6_hlim == 33 || !has(EXACT));
    EQ(ntohs(ip->ip6_plen), DATAGRAM_SIZE);
    OK(memcmp(&ip->ip6_src, &((struct sockaddr_in6 *)&peer_address)->sin6_addr, 16));
    OK(memcmp(&ip->ip6_dst, &((struct sockaddr_in6 *)&local_address)->sin6_addr, 16));
}

/* The server checks the header, and answers with nothing to go on but the completion. */
static void check_header(void (*check)(const struct end *))
{
    struct end *e = pair(.type = IBV_QPT_UD);
    OK(ibv_destroy_ah(e->ah));
    post_receive(e, 1, 0, 1000);
    barrier();
    if (client) {
        struct ibv_ah_attr path = path_to(e->peer.gid);
        path.grh.hop_limit = 33;
        path.grh.traffic_class = 0x28;
        e->ah = MADE(ibv_create_ah(e->pd, &path));
        perform(e, IBV_WR_SEND, .at = 2000, .length = 100);
        received(e, 1);
    } else {
        struct ibv_wc wc = received(e, 1);
        check(e);
        e->ah = MADE(ibv_create_ah_from_wc(e->pd, &wc, (struct ibv_grh *)e->buf, 1));
        e->peer.qpn = wc.src_qp;
        perform(e, IBV_WR_SEND);
    }
}

CASE(ud_delivers_the_ipv4_header, UD | ROCE) { check_header(check_ipv4_header); }

CASE(ud_delivers_the_ipv6_header, UD | ROCE | IPV6)
{
    use_ipv6();
    check_header(check_ipv6_header);
}

CASE(ud_drops_a_wrong_qkey, UD)
{
    struct end *e = with_a_receive(IBV_QPT_UD);
    if (client) {
        e->shape.qkey = QKEY + 1;
        perform(e, IBV_WR_SEND, .length = 100);
        e->shape.qkey = QKEY;
    }
    check_dropped(e);
}

CASE(ud_sends_its_own_qkey_for_a_controlled_one, UD | EXACT)
{
    struct end *e = pair(.type = IBV_QPT_UD);
    e->shape.qkey = 0x80000000;
    works(e);
}

CASE(ud_qkey_can_change_in_rts, UD)
{
    struct end *e = pair(.type = IBV_QPT_UD);
    e->shape.qkey = 7;
    OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qkey = 7}, IBV_QP_QKEY));
    EQ(query(e).qkey, 7);
    works(e);
}

CASE(ud_refuses_more_than_the_mtu, UD | EXACT)
{
    struct end *e = with_a_receive(IBV_QPT_UD);
    if (client)
        refused(e, IBV_WR_SEND, .length = port_mtu() + 1);
    barrier();
    stays_empty(e->recv_cq);
}

CASE(ud_never_overflows_a_receive, UD | EXACT)
{
    struct end *e = pair(.type = IBV_QPT_UD);
    post_receive(e, 1, 0, GRH_SIZE + 99);
    barrier();
    if (client) {
        fill(e->buf, 100, 1);
        perform(e, IBV_WR_SEND, .length = 100);
        perform(e, IBV_WR_SEND, .length = 3);
        return;
    }
    /* The specification lets the responder either report the datagram or drop it. */
    struct ibv_wc wc = next_completion(HERE, e->recv_cq);
    CHECK(wc.status == IBV_WC_LOC_LEN_ERR || (!wc.status && wc.byte_len == GRH_SIZE + 3));
    PRISTINE(e->buf + GRH_SIZE + 99, 8);
}

CASE(ud_reaches_several_qps_from_one, UD)
{
    struct end *first = with_a_receive(IBV_QPT_UD), *second = with_a_receive(IBV_QPT_UD);
    if (client) {
        perform(first, IBV_WR_SEND);
        first->peer.qpn = second->peer.qpn;
        perform(first, IBV_WR_SEND);
    } else {
        EQ(received(first, 1).src_qp, first->peer.qpn);
        EQ(received(second, 1).src_qp, first->peer.qpn);
    }
}

CASE(ud_delivers_after_the_sender_is_destroyed, UD)
{
    struct end *e = with_a_receive(IBV_QPT_UD);
    if (client) {
        fill(e->buf, 1000, 1);
        perform(e, IBV_WR_SEND, .length = 1000);
        destroy_ends();
    }
    barrier();
    if (server) {
        received(e, 1);
        FILLED(e->buf + 16 * KIB + GRH_SIZE, 1000, 1);
    }
}
