/* Queries, bad arguments and the order of destruction, with rdma-core's return conventions. */
#include "suite.h"

#include <sys/mman.h>

static struct ibv_device_attr limits(void)
{
    struct ibv_device_attr attr;
    OK(ibv_query_device(device(), &attr));
    return attr;
}

CASE(attributes_are_consistent, SOLO)
{
    struct ibv_device_attr attr = limits();
    struct ibv_device_attr_ex extended;
    OK(ibv_query_device_ex(device(), NULL, &extended));
    EQ(extended.orig_attr.max_qp_wr, attr.max_qp_wr);
    CHECK(attr.node_guid && attr.node_guid == ibv_get_device_guid(device()->device));
    EQ(attr.phys_port_cnt, 1);
    CHECK(attr.max_qp > 0 && attr.max_cq > 0 && attr.max_mr > 0 && attr.max_pd > 0);
    CHECK(attr.max_srq > 0 && attr.max_sge >= 4 && device()->num_comp_vectors > 0);
    /* librdmacm keeps these in eight bits, and 255 means "the most". */
    CHECK(attr.max_qp_rd_atom >= 16 && attr.max_qp_rd_atom < 255);
    CHECK(attr.max_qp_init_rd_atom >= 16 && attr.max_qp_init_rd_atom < 255);
    EQ(attr.atomic_cap != IBV_ATOMIC_NONE, has(ATOMIC));
    EQ(device()->device->transport_type, has(IWARP) ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB);
}

CASE(the_port_is_active, SOLO)
{
    struct ibv_port_attr port;
    OK(ibv_query_port(device(), 1, &port));
    EQ(port.state, IBV_PORT_ACTIVE);
    EQ(port.link_layer, has(INFINIBAND) ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET);
    CHECK(port.active_mtu >= IBV_MTU_256 && port.active_mtu <= port.max_mtu);
    EQ(ibv_query_port(device(), 0, &port), EINVAL);
    EQ(ibv_query_port(device(), 2, &port), EINVAL);
}

CASE(gid_and_pkey_tables, SOLO | MANUAL)
{
    struct ibv_port_attr port;
    struct ibv_gid_entry entry, table[64];
    union ibv_gid gid;
    __be16 pkey;
    OK(ibv_query_port(device(), 1, &port));
    OK(ibv_query_gid(device(), 1, gid_index(), &gid));
    OK(ibv_query_gid_ex(device(), 1, gid_index(), &entry, 0));
    OK(memcmp(&entry.gid, &gid, sizeof gid));
    EQ(entry.gid_type, has(ROCE) ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB);
    EQ(entry.ndev_ifindex != 0, has(ROCE));
    CHECK(ibv_query_gid_table(device(), table, COUNT(table), 0) > 0);
    EQ(ibv_query_gid(device(), 1, port.gid_tbl_len, &gid), -1);
    EQ(ibv_query_gid(device(), 2, 0, &gid), -1);
    EQ(ibv_query_gid_ex(device(), 1, port.gid_tbl_len, &entry, 0), EINVAL);
    OK(ibv_query_pkey(device(), 1, 0, &pkey));
    EQ(pkey, 0xFFFF);
    EQ(ibv_get_pkey_index(device(), 1, pkey), 0);
    EQ(ibv_query_pkey(device(), 1, port.pkey_tbl_len, &pkey), -1);
}

CASE(contexts_come_and_go, SOLO)
{
    struct end *e = lone_end();
    REPEAT(i, 20) {
        struct ibv_context *other = open_device();
        CHECK(other != device() && other->async_fd != device()->async_fd);
        OK(ibv_dealloc_pd(MADE(ibv_alloc_pd(other))));
        OK(ibv_close_device(other));
    }
    EQ(state_of(e), IBV_QPS_RESET);
}

CASE(objects_describe_themselves, SOLO | EXACT)
{
    struct end *e = lone_end(.channel = true, .signal_all = true);
    CHECK(e->pd->context == device() && e->channel->context == device());
    CHECK(e->mr->pd == e->pd && e->mr->addr == e->buf && e->mr->length == e->shape.size);
    CHECK(e->send_cq->cq_context == &e->send_cq && e->send_cq->channel == e->channel);
    CHECK(e->send_cq->cqe >= (int)e->shape.cq_size);
    CHECK(e->qp->qp_context == e && e->qp->pd == e->pd && e->qp->recv_cq == e->recv_cq);
    CHECK(e->qp->qp_num > 0 && e->qp->qp_num < 0xFFFFFF && e->qp->qp_type == IBV_QPT_RC);
    CHECK(e->cap.max_send_wr >= e->shape.depth && e->cap.max_recv_wr >= e->shape.depth);
    CHECK(e->cap.max_send_sge >= e->shape.sge && e->cap.max_inline_data >= e->shape.inline_size);

    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(e->qp, &attr, IBV_QP_CAP, &init));
    CHECK(init.send_cq == e->send_cq && init.qp_context == e && init.sq_sig_all);
    EQ(attr.cap.max_send_wr, e->cap.max_send_wr);
    EQ(init.cap.max_inline_data, e->cap.max_inline_data);
}

CASE(bad_cq_arguments, SOLO)
{
    NULL_WITH(ibv_create_cq(device(), 0, NULL, NULL, 0), EINVAL);
    NULL_WITH(ibv_create_cq(device(), -1, NULL, NULL, 0), EINVAL);
    NULL_WITH(ibv_create_cq(device(), limits().max_cqe + 1, NULL, NULL, 0), EINVAL);
    NULL_WITH(ibv_create_cq(device(), 1, NULL, NULL, device()->num_comp_vectors), EINVAL);
    OK(ibv_destroy_cq(MADE(ibv_create_cq(device(), limits().max_cqe, NULL, NULL, 0))));
}

CASE(bad_region_arguments, SOLO)
{
    struct ibv_pd *pd = lone_end()->pd;
    size_t page = getpagesize();
    uint8_t *pages = map_buffer(3 * page);
    NULL_WITH(ibv_reg_mr(pd, pages, page, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    NULL_WITH(ibv_reg_mr(pd, pages, page, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    NULL_WITH(ibv_reg_mr(pd, pages, SIZE_MAX, 0), EINVAL);
    OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, pages, page, IBV_ACCESS_RELAXED_ORDERING))));

    OK(mprotect(pages, page, PROT_READ));
    NULL_WITH(ibv_reg_mr(pd, pages, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, pages, page, IBV_ACCESS_REMOTE_READ))));
    OK(munmap(pages + page, page));
    NULL_WITH(ibv_reg_mr(pd, pages, 3 * page, 0), EFAULT);
    NULL_WITH(ibv_reg_mr(pd, NULL, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
}

static struct ibv_qp *qp_with(struct end *e, enum ibv_qp_type type, struct ibv_qp_cap cap)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = cap, .qp_type = type};
    return ibv_create_qp(e->pd, &attr);
}

CASE(bad_qp_arguments, SOLO)
{
    struct end *e = lone_end();
    const uint32_t depth = limits().max_qp_wr, sge = limits().max_sge;
    const struct ibv_qp_cap too_large[] = {
        {depth + 1, 1, 1, 1, 0}, {1, depth + 1, 1, 1, 0}, {1, 1, sge + 1, 1, 0},
        {1, 1, 1, sge + 1, 0},   {1, 1, 1, 1, 1 << 20},
    };
    EACH(cap, too_large) {
        doing("capacities %td", cap - too_large);
        NULL_WITH(qp_with(e, IBV_QPT_RC, *cap), EINVAL);
    }
    CHECK(!qp_with(e, 77, e->cap));
}

CASE(advertised_qp_limits_can_be_had, SOLO | EXACT)
{
    const uint32_t depth = limits().max_qp_wr, sge = limits().max_sge;
    struct ibv_qp_cap most = {depth, depth, sge, sge, 0};
    OK(ibv_destroy_qp(MADE(qp_with(lone_end(), IBV_QPT_RC, most))));
}

CASE(bad_address_handles, SOLO | UD)
{
    struct end *e = lone_end();
    struct ibv_ah_attr path = path_to(e->peer.gid);
    path.port_num = 2;
    NULL_WITH(ibv_create_ah(e->pd, &path), EINVAL);
    path.port_num = 1;
    path.is_global = 1;
    path.grh.sgid_index = 255;
    CHECK(!ibv_create_ah(e->pd, &path));
}

CASE(objects_in_use_are_busy, SOLO)
{
    struct end *e = lone_end(.channel = true, .srq = true);
    EQ(ibv_destroy_cq(e->send_cq), EBUSY);
    EQ(ibv_destroy_cq(e->recv_cq), EBUSY);
    EQ(ibv_destroy_srq(e->srq), EBUSY);
    EQ(ibv_destroy_comp_channel(e->channel), EBUSY);
    OK(ibv_dereg_mr(e->mr));
    e->mr = NULL;
    EQ(ibv_dealloc_pd(e->pd), EBUSY);
    destroy_qp(e);
    EQ(ibv_dealloc_pd(e->pd), EBUSY); /* the SRQ is left */
}

CASE(a_region_or_an_address_handle_holds_its_pd, SOLO | UD)
{
    struct end *e = lone_end();
    struct ibv_pd *pd = MADE(ibv_alloc_pd(device()));
    struct ibv_mr *mr = MADE(ibv_reg_mr(pd, e->buf, 1, 0));
    EQ(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_dereg_mr(mr));
    struct ibv_ah_attr path = path_to(e->peer.gid);
    struct ibv_ah *ah = MADE(ibv_create_ah(pd, &path));
    EQ(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_destroy_ah(ah));
    OK(ibv_dealloc_pd(pd));
}

CASE(keys_are_unpredictable, SOLO | EXACT)
{
    struct end *e = lone_end();
    uint32_t keys[16], peer_keys[COUNT(keys)];
    bool evenly_spaced = true;
    REPEAT(i, COUNT(keys)) {
        struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, e->buf, 1, FULL_ACCESS));
        keys[i] = mr->rkey;
        OK(ibv_dereg_mr(mr));
        evenly_spaced &= i < 2 || keys[i] - keys[i - 1] == keys[1] - keys[0];
    }
    CHECK(!evenly_spaced);
    TELL(keys);
    HEAR(peer_keys);
    CHECK(memcmp(keys, peer_keys, sizeof keys));
}
