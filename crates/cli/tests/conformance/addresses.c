/* Peers that cannot be reached. The cases that name one run only between two namespaces. */
#include "suite.h"

/* An address that no host has, on the link or beyond every route. */
static struct sockaddr_storage absent_peer(bool is_on_link)
{
    struct sockaddr_storage address = peer_address;
    if (address.ss_family == AF_INET)
        ((uint8_t *)&((struct sockaddr_in *)&address)->sin_addr)[is_on_link ? 3 : 2] ^= 0x40;
    else
        ((struct sockaddr_in6 *)&address)->sin6_addr.s6_addr[is_on_link ? 15 : 5] ^= 0x40;
    return address;
}

static void aim(struct end *e, bool is_on_link)
{
    struct sockaddr_storage address = absent_peer(is_on_link);
    e->peer = card_of(e);
    memcpy(e->peer.gid.raw + 12, &((struct sockaddr_in *)&address)->sin_addr, 4);
}

CASE(a_qp_or_an_address_handle_needs_a_route_and_a_neighbour, WIRE)
{
    struct end *e = lone_end();
    struct ibv_qp_attr attr;
    raise_to(e, IBV_QPS_INIT);
    REPEAT(is_on_link, 2) {
        int error = is_on_link ? ETIMEDOUT : ENETUNREACH;
        aim(e, is_on_link);
        int mask = step_to(e, IBV_QPS_RTR, &attr);
        if (client)
            EQ(ibv_modify_qp(e->qp, &attr, mask), error);
        else
            NULL_WITH(ibv_create_ah(e->pd, &attr.ah_attr), error);
    }
    EQ(state_of(e), IBV_QPS_INIT);
    swap_cards(e);
    raise_to(e, IBV_QPS_RTS);
    barrier();
    works(e);
}

static void resolve_absent_peers(void)
{
    if (server)
        use_ipv6();
    struct sockaddr_storage far = absent_peer(false), near = absent_peer(true);
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    FAILS_WITH(rdma_resolve_addr(id, LOCAL, (struct sockaddr *)&far, 500), ENETUNREACH);
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&near, 500));
    EQ(cm_event(ADDR_ERROR).event.status, -ETIMEDOUT);
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer_address, 10000));
    cm_event(ADDR_RESOLVED);
    OK(rdma_destroy_id(id));
}

CASE(resolving_needs_a_route_and_a_neighbour, WIRE | IPV6) { resolve_absent_peers(); }

CASE(resolving_on_iwarp_does_too, EXACT | IWARP | IPV6) { resolve_absent_peers(); }

CASE(only_a_roce_port_requires_a_grh, SOLO)
{
    struct ibv_port_attr port;
    OK(ibv_query_port(device(), 1, &port));
    EQ(port.flags & IBV_QPF_GRH_REQUIRED, has(ROCE) ? IBV_QPF_GRH_REQUIRED : 0);
}
