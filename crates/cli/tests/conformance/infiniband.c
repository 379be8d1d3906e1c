/* What only InfiniBand has: LIDs, service levels, partitions, and a GRH that may be absent. */
#include "suite.h"

/* Indexes in the P_Key table of use_subnet(). */
enum { DEFAULT, FULL, LIMITED, OTHER };

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

/* Gives each port four LIDs and four P_Keys. Call it before anything else. */
static void use_subnet(void)
{
    specified_timeouts();
    OK(setenv("SOFTVERBS_LMC", "2", 1));
    OK(setenv("SOFTVERBS_PKEY", "0xffff,0x8001,0x0001,0x8002", 1));
}

static struct ibv_port_attr port(void)
{
    struct ibv_port_attr attr;
    OK(ibv_query_port(device(), 1, &attr));
    return attr;
}

/* A pair whose path has these bits in the peer's LID. */
static struct end *pair_by(struct shape shape, uint8_t peer_bits)
{
    struct end *e = make_end(shape, NULL);
    swap_cards(e);
    e->peer.lid |= peer_bits;
    raise_to(e, IBV_QPS_RTS);
    barrier();
    return e;
}

CASE(a_port_has_its_place_in_the_subnet, INFINIBAND)
{
    use_subnet();
    struct ibv_port_attr attr = port();
    CHECK(attr.lid && attr.lid < 0xC000 && attr.lid % 4 == 0 && attr.lmc == 2);
    CHECK(attr.sm_lid && attr.sm_lid < 0xC000 && attr.sm_lid >> 2 != attr.lid >> 2);
    EQ(attr.active_mtu, IBV_MTU_4096);
    EQ(attr.port_cap_flags & IBV_PORT_IP_BASED_GIDS, 0);
    EQ(attr.pkey_tbl_len, 4);
    __be16 pkey;
    OK(ibv_query_pkey(device(), 1, LIMITED, &pkey));
    EQ(ntohs(pkey), 0x0001);
    EQ(ibv_get_pkey_index(device(), 1, htons(0x8002)), OTHER);
    EQ(ibv_get_pkey_index(device(), 1, htons(0x8003)), -1);

    struct end *e = pair();
    struct card ours = card_of(e);
    EQ(be64toh(ours.gid.global.subnet_prefix), 0xFE80ULL << 48);
    EQ(ours.gid.global.interface_id, ibv_get_device_guid(device()->device));
    bool is_one_host = !memcmp(&local_address, &peer_address, sizeof local_address);
    EQ(ours.lid == e->peer.lid, is_one_host);
    EQ(ours.gid.global.interface_id == e->peer.gid.global.interface_id, is_one_host);
}

/* There are so many messages that a local pair gets a ring of its own on the way. */
CASE(completions_say_how_a_message_came, INFINIBAND)
{
    use_subnet();
    EACH(type, types) {
        const uint8_t our_bits = client ? 1 : 2, their_bits = 3 - our_bits;
        struct end *e = pair_by(SHAPE(.type = *type, .pkey_index = client ? FULL : LIMITED,
                                      .sl = client ? 5 : 9, .path_bits = our_bits),
                                their_bits);
        REPEAT(round, 10) {
            doing("type %d, round %u", *type, round);
            REPEAT(i, 16)
                post_receive(e, i, KIB, KIB);
            barrier();
            REPEAT(i, 16)
                perform(e, IBV_WR_SEND, .length = 8);
            REPEAT(i, 16) {
                struct ibv_wc wc = received(e, i);
                EQ(wc.slid, e->peer.lid);
                EQ(wc.sl, client ? 9 : 5);
                EQ(wc.dlid_path_bits, our_bits);
                EQ(wc.pkey_index, e->shape.pkey_index);
                EQ(wc.wc_flags & IBV_WC_GRH, 0);
            }
        }
    }
}

CASE(the_two_ends_need_not_agree_on_path_bits, INFINIBAND)
{
    use_subnet();
    works(pair_by(SHAPE(), client ? 3 : 0));
}

/* The server answers with nothing to go on but the completion and the start of the receive. */
CASE(a_datagram_has_a_grh_only_if_one_was_sent, INFINIBAND)
{
    REPEAT(is_global, 2) {
        struct end *e = pair(.type = IBV_QPT_UD);
        OK(ibv_destroy_ah(e->ah));
        post_receive(e, 1, 0, KIB);
        barrier();
        if (client) {
            struct ibv_ah_attr path = path_to(e->peer.gid);
            path.is_global = is_global;
            path.grh.hop_limit = 1;
            path.grh.traffic_class = 0x28;
            path.grh.flow_label = 0x12345;
            e->ah = MADE(ibv_create_ah(e->pd, &path));
            perform(e, IBV_WR_SEND, .at = 2 * KIB, .length = 100);
        }
        struct ibv_wc wc = received(e, 1);
        EQ(wc.wc_flags & IBV_WC_GRH, is_global ? IBV_WC_GRH : 0);
        EQ(wc.byte_len, GRH_SIZE + 100);
        struct ibv_grh *grh = (struct ibv_grh *)e->buf;
        if (is_global) {
            struct card ours = card_of(e);
            EQ(ntohl(grh->version_tclass_flow), 0x62812345);
            /* BTH, DETH, payload and ICRC. */
            EQ(ntohs(grh->paylen), 12 + 8 + 100 + 4);
            EQ(grh->next_hdr, 0x1B);
            OK(memcmp(&grh->sgid, &e->peer.gid, sizeof grh->sgid));
            OK(memcmp(&grh->dgid, &ours.gid, sizeof grh->dgid));
        } else {
            PRISTINE(e->buf, GRH_SIZE);
        }
        if (server) {
            e->ah = MADE(ibv_create_ah_from_wc(e->pd, &wc, grh, 1));
            perform(e, IBV_WR_SEND, .at = 2 * KIB, .length = 100);
        }
    }
}

CASE(a_connection_may_have_a_grh, INFINIBAND)
{
    struct end *e = lone_end(.mtu = IBV_MTU_4096);
    struct ibv_qp_attr attr;
    swap_cards(e);
    raise_to(e, IBV_QPS_INIT);
    int mask = step_to(e, IBV_QPS_RTR, &attr);
    attr.ah_attr.is_global = 1;
    OK(ibv_modify_qp(e->qp, &attr, mask));
    raise_to(e, IBV_QPS_RTS);
    barrier();
    fill(e->buf, 10000, client);
    perform(e, IBV_WR_RDMA_WRITE, .to = 16 * KIB, .length = 10000);
    barrier();
    FILLED(e->buf + 16 * KIB, 10000, server);
}

/* Both sides call it. The client's request must come to nothing. */
static void check_gets_nothing(struct end *e, enum ibv_wr_opcode opcode)
{
    const bool is_reliable = e->shape.type == IBV_QPT_RC;
    post_receive(e, 1, 0, 32 * KIB);
    barrier();
    if (client) {
        /* A Write of this length could take the direct route. */
        const size_t length = opcode == IBV_WR_SEND ? 100 : 32 * KIB;
        fill(e->buf, length, 1);
        post(e, opcode, .id = 2, .length = length);
        send_ends(e, 2, is_reliable ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
    }
    barrier();
    if (server) {
        stays_empty(e->recv_cq);
        PRISTINE(e->buf, 32 * KIB);
    }
}

CASE(a_lid_that_no_port_has_leads_nowhere, INFINIBAND)
{
    specified_timeouts();
    REPEAT(way, 3)
        EACH(type, types) {
            doing("way %u, type %d", way, *type);
            struct end *e = lone_end(.type = *type, HASTY);
            swap_cards(e);
            const uint16_t wrong[] = {e->peer.lid + 64, 0, port().sm_lid};
            if (client)
                e->peer.lid = wrong[way];
            raise_to(e, IBV_QPS_RTS);
            check_gets_nothing(e, *type == IBV_QPT_RC && way ? IBV_WR_RDMA_WRITE : IBV_WR_SEND);
        }
}

CASE(an_answer_to_the_wrong_lid_is_none, INFINIBAND)
{
    specified_timeouts();
    struct end *e = lone_end(HASTY);
    swap_cards(e);
    e->peer.lid += server ? 64 : 0;
    raise_to(e, IBV_QPS_RTS);
    barrier();
    if (client) {
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = 32 * KIB);
        send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
    }
}

CASE(a_qp_in_another_partition_gets_nothing, INFINIBAND)
{
    use_subnet();
    const uint16_t apart[][2] = {{FULL, OTHER}, {LIMITED, LIMITED}, {DEFAULT, FULL}};
    const struct {
        enum ibv_qp_type type;
        enum ibv_wr_opcode opcode;
    } requests[] = {{IBV_QPT_RC, IBV_WR_SEND},
                    {IBV_QPT_RC, IBV_WR_RDMA_WRITE},
                    {IBV_QPT_UC, IBV_WR_SEND},
                    {IBV_QPT_UD, IBV_WR_SEND}};
    EACH(indexes, apart)
        EACH(it, requests) {
            doing("apart[%td], requests[%td]", indexes - apart, it - requests);
            const uint32_t before = port().bad_pkey_cntr;
            check_gets_nothing(pair(.type = it->type, .pkey_index = (*indexes)[server], HASTY),
                               it->opcode);
            if (server)
                UNTIL(port().bad_pkey_cntr > before);
        }
}

CASE(a_full_member_reaches_all_of_its_partition, INFINIBAND)
{
    use_subnet();
    const uint16_t together[][2] = {{FULL, FULL}, {FULL, LIMITED}, {LIMITED, FULL}};
    const uint32_t before = port().bad_pkey_cntr;
    EACH(indexes, together)
        EACH(type, types)
            works(pair(.type = *type, .pkey_index = (*indexes)[server]));
    EQ(port().bad_pkey_cntr, before);
}

CASE(a_qp_migrates_to_another_lid_of_its_port, INFINIBAND)
{
    use_subnet();
    struct end *e = pair();
    REPEAT(turn, 3) {
        doing("turn %u", turn);
        struct ibv_qp_attr attr = {
            .path_mig_state = IBV_MIG_REARM,
            .alt_ah_attr = {.dlid = e->peer.lid | (turn + 1), .src_path_bits = turn + 1, .port_num = 1},
            .alt_port_num = 1,
            .alt_pkey_index = turn % 2 ? DEFAULT : OTHER,
            .alt_timeout = 17,
        };
        OK(ibv_modify_qp(e->qp, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
        barrier();
        works(e);
        EQ(query(e).path_mig_state, IBV_MIG_ARMED);
        barrier();
        attr.path_mig_state = IBV_MIG_MIGRATED;
        if (client)
            OK(ibv_modify_qp(e->qp, &attr, IBV_QP_PATH_MIG_STATE));
        works(e);
        async_event(e, IBV_EVENT_PATH_MIG, e->qp);
        post_receive(e, 1, KIB, KIB);
        barrier();
        perform(e, IBV_WR_SEND);
        struct ibv_wc wc = received(e, 1);
        EQ(wc.slid, attr.alt_ah_attr.dlid);
        EQ(wc.pkey_index, attr.alt_pkey_index);
    }
}

CASE(a_group_needs_a_multicast_lid, INFINIBAND | SOLO)
{
    union ibv_gid mgid = {.raw = {0xFF, 0x12, [15] = 1}};
    struct end *e = lone_end(.type = IBV_QPT_UD);
    EQ(ibv_attach_mcast(e->qp, &mgid, 0), EINVAL);
    EQ(ibv_attach_mcast(e->qp, &mgid, 0xFFFF), EINVAL);
}

CASE(rdma_cm_gives_the_true_path, INFINIBAND)
{
    OK(setenv("SOFTVERBS_PKEY", client ? "0x0001" : "0xffff,0x8001", 1));
    struct end *e = cm_pair(PARAM());
    struct card ours = card_of(e);
    swap_cards(e);
    const struct ibv_sa_path_rec *path = e->id->route.path_rec;
    const struct rdma_ib_addr *address = &e->id->route.addr.addr.ibaddr;
    EQ(e->id->route.num_paths, 1);
    EQ(ntohs(path->slid), ours.lid);
    EQ(ntohs(path->dlid), e->peer.lid);
    OK(memcmp(&path->sgid, &ours.gid, sizeof ours.gid));
    OK(memcmp(&path->dgid, &e->peer.gid, sizeof ours.gid));
    OK(memcmp(&address->sgid, &ours.gid, sizeof ours.gid));
    OK(memcmp(&address->dgid, &e->peer.gid, sizeof ours.gid));
    EQ(ntohs(path->pkey), client ? 0x0001 : 0x8001);
    EQ(address->pkey, path->pkey);
    CHECK(path->mtu == IBV_MTU_4096 && path->rate == IBV_RATE_100_GBPS && !path->hop_limit);
    struct ibv_qp_attr attr = query(e);
    CHECK(attr.ah_attr.dlid == e->peer.lid && !attr.ah_attr.is_global);
    EQ(attr.pkey_index, server);
    works(e);
}

CASE(rdma_cm_connects_only_within_a_partition, INFINIBAND)
{
    OK(setenv("SOFTVERBS_PKEY", client ? "0x8001" : "0x8002", 1));
    const uint32_t before = port().bad_pkey_cntr;
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        make_end(SHAPE(), id);
        OK(rdma_connect(id, PARAM()));
        cm_event(REJECTED);
    }
    barrier();
    if (server) {
        no_cm_event();
        EQ(port().bad_pkey_cntr, before + 1);
        OK(rdma_destroy_id(id));
    }
}
