/* UD multicast, through verbs and through rdma_cm. */
#include "suite.h"

#include <sys/wait.h>

#define MULTICAST_QPN 0xFFFFFF

static union ibv_gid group(unsigned number)
{
    /* What rdma_cm makes of the IPv4 group below. */
    if (has(INFINIBAND))
        return (union ibv_gid){
            .raw = {0xFF, 0x12, 0x40, 0x1B, 0xFF, 0xFF, 0, 1, [12] = 15, 7, number >> 8, number}};
    if (local_address.ss_family == AF_INET6)
        return (union ibv_gid){.raw = {0xFF, 0x05, [13] = 7, number >> 8, number}};
    return (union ibv_gid){.raw = {[10] = 0xFF, 0xFF, 239, 7, number >> 8, number}};
}

static struct end *datagram_end(void)
{
    struct end *e = lone_end(.type = IBV_QPT_UD);
    raise_to(e, IBV_QPS_RTS);
    REPEAT(i, 4)
        post_receive(e, i, (i + 1) * KIB, KIB);
    return e;
}

static struct end *member_of(union ibv_gid mgid)
{
    struct end *e = datagram_end();
    OK(ibv_attach_mcast(e->qp, &mgid, GROUP_LID));
    return e;
}

static void send_by(struct end *e, struct ibv_ah_attr path, unsigned length)
{
    if (e->ah)
        OK(ibv_destroy_ah(e->ah));
    e->ah = MADE(ibv_create_ah(e->pd, &path));
    e->peer.qpn = MULTICAST_QPN;
    fill(e->buf, length, length);
    perform(e, IBV_WR_SEND, .length = length);
}

static void check_gets(struct end *e, unsigned receive, unsigned length)
{
    EQ(received(e, receive).byte_len, GRH_SIZE + length);
    FILLED(e->buf + (receive + 1) * KIB + GRH_SIZE, length, length);
}

static void check_one_copy_each(void)
{
    union ibv_gid ours = group(1), other = group(2);
    struct end *members[] = {member_of(ours), member_of(ours)}, *outsider = member_of(other);
    OK(ibv_attach_mcast(members[0]->qp, &ours, GROUP_LID));
    barrier();
    REPEAT(i, 2) {
        if (client)
            send_by(members[0], path_to(ours), 100 + i);
        EACH(e, members)
            check_gets(*e, i, 100 + i);
    }
    EACH(e, members) {
        stays_empty((*e)->recv_cq);
        OK(ibv_detach_mcast((*e)->qp, &ours, GROUP_LID));
    }
    stays_empty(outsider->recv_cq);
    OK(ibv_detach_mcast(outsider->qp, &other, GROUP_LID));
}

CASE(each_attached_qp_gets_one_copy, UD | EXACT) { check_one_copy_each(); }

static void check_over_ipv6(void)
{
    use_ipv6();
    check_one_copy_each();
}

/* Linux routes no IPv6 multicast over loopback, so that is left to shared memory. */
CASE(ipv6_groups_work_within_a_host, UD | ROCE | IPV6 | SHM) { check_over_ipv6(); }
CASE(ipv6_groups_work_between_hosts, UD | IPV6 | WIRE) { check_over_ipv6(); }

CASE(a_sender_follows_joins_and_leaves, UD | EXACT)
{
    union ibv_gid mgid = group(3);
    struct end *e = datagram_end();
    REPEAT(round, 4) {
        if (server && round)
            OK((round % 2 ? ibv_attach_mcast : ibv_detach_mcast)(e->qp, &mgid, GROUP_LID));
        barrier();
        if (client)
            send_by(e, path_to(mgid), 100 + round);
        barrier();
        if (server && round % 2)
            check_gets(e, round / 2, 100 + round);
        else
            stays_empty(e->recv_cq);
    }
    if (server)
        OK(ibv_detach_mcast(e->qp, &mgid, GROUP_LID));
}

CASE(a_group_can_be_joined_again_while_a_child_starts, UD | SOLO | EXACT)
{
    union ibv_gid mgid = group(1);
    struct end *e = member_of(mgid);
    start_slow_child();
    OK(ibv_detach_mcast(e->qp, &mgid, GROUP_LID));
    OK(ibv_attach_mcast(e->qp, &mgid, GROUP_LID));
    OK(ibv_detach_mcast(e->qp, &mgid, GROUP_LID));
    CHECK(wait(NULL) > 0);
}

CASE(bad_attachments_are_refused, UD | SOLO | EXACT)
{
    union ibv_gid mgid = group(0);
    struct end *e = datagram_end();
    union ibv_gid unicast = card_of(e).gid;
    EQ(ibv_attach_mcast(lone_end()->qp, &mgid, GROUP_LID), EINVAL);
    EQ(ibv_attach_mcast(e->qp, &unicast, GROUP_LID), EINVAL);
    EQ(ibv_detach_mcast(e->qp, &mgid, GROUP_LID), EINVAL);

    struct ibv_device_attr limits;
    OK(ibv_query_device(device(), &limits));
    REPEAT(i, limits.max_mcast_grp + 1u) {
        mgid = group(i);
        EQ(ibv_attach_mcast(e->qp, &mgid, GROUP_LID), (int)i < limits.max_mcast_grp ? 0 : ENOMEM);
    }
    EQ(ibv_destroy_qp(e->qp), EBUSY);
    REPEAT(i, limits.max_mcast_grp + 0u) {
        mgid = group(i);
        OK(ibv_detach_mcast(e->qp, &mgid, GROUP_LID));
    }
}

CASE(a_send_only_member_receives_nothing, UD | EXACT)
{
    union ibv_gid mgid = group(4);
    struct sockaddr_in address = {.sin_family = AF_INET};
    address.sin_addr.s_addr = inet_addr("239.7.0.4");
    struct rdma_cm_join_mc_attr_ex join = {
        .comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
        .join_flags = client ? RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER : RDMA_MC_JOIN_FLAG_FULLMEMBER,
        .addr = (struct sockaddr *)&address,
    };
    struct rdma_cm_id *id = cm_id(RDMA_PS_UDP);
    FAILS_WITH(rdma_join_multicast_ex(id, &join, NULL), EINVAL);
    OK(rdma_resolve_addr(id, LOCAL, join.addr, 10000));
    cm_event(ADDR_RESOLVED);
    struct end *e = make_end(SHAPE(.type = IBV_QPT_UD, .qkey = RDMA_UDP_QKEY), id);
    REPEAT(i, 2)
        post_receive(e, i, (i + 1) * KIB, KIB);
    FAILS_WITH(rdma_leave_multicast(id, join.addr), EADDRNOTAVAIL);
    OK(rdma_join_multicast_ex(id, &join, e));
    struct rdma_ud_param joined = cm_event(MULTICAST_JOIN).event.param.ud;
    CHECK(joined.private_data == e && !memcmp(&joined.ah_attr.grh.dgid, &mgid, sizeof mgid));
    EQ(joined.qp_num, MULTICAST_QPN);
    EQ(joined.qkey, RDMA_UDP_QKEY);
    barrier();
    if (client) {
        send_by(e, joined.ah_attr, 100);
        stays_empty(e->recv_cq);
    } else {
        check_gets(e, 0, 100);
    }
    OK(rdma_leave_multicast(id, join.addr));
    barrier();
    if (client)
        send_by(e, joined.ah_attr, 101);
    barrier();
    stays_empty(e->recv_cq);
}
