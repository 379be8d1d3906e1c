/* rdma_cm: addresses, connecting, private data, rejection and what is negotiated. */
#include "suite.h"

#include <rdma/rdma_verbs.h>

static bool same_host(const struct sockaddr *address, const struct sockaddr_storage *expected)
{
    struct sockaddr_storage copy = {0};
    memcpy(&copy, address,
           address->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                         : sizeof(struct sockaddr_in6));
    ((struct sockaddr_in *)&copy)->sin_port = 0;
    return !memcmp(&copy, expected, sizeof copy);
}

static void check_connection(void)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    id->context = &id;
    struct end *e;
    if (client) {
        e = make_end(SHAPE(), id);
        EQ(state_of(e), IBV_QPS_INIT);
        OK(rdma_connect(id, PARAM()));
    } else {
        struct rdma_cm_event request = cm_event(CONNECT_REQUEST).event;
        CHECK(request.listen_id == id && request.id != id && request.id->context == id->context);
        e = make_end(SHAPE(), request.id);
        OK(rdma_accept(e->id, PARAM()));
    }
    OK(cm_event(ESTABLISHED).event.status);
    CHECK(e->id->verbs && e->id->port_num == 1 && e->id->qp_type == IBV_QPT_RC);
    EQ(state_of(e), IBV_QPS_RTS);
    CHECK(same_host(rdma_get_local_addr(e->id), &local_address));
    CHECK(same_host(rdma_get_peer_addr(e->id), &peer_address));
    uint16_t ours = rdma_get_src_port(e->id), theirs;
    TELL(ours);
    HEAR(theirs);
    EQ(rdma_get_dst_port(e->id), theirs);
    swap_cards(e);
    CHECK(has(IWARP) || query(e).dest_qp_num == e->peer.qpn);
    works(e);
    if (client)
        perform(e, IBV_WR_RDMA_READ, .length = 5000);
}

CASE(over_ipv4, ANY) { check_connection(); }

CASE(over_ipv6, IPV6)
{
    use_ipv6();
    check_connection();
}

static void check_wildcard(int family)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    if (server) {
        struct sockaddr_storage own = local_address;
        local_address = (struct sockaddr_storage){.ss_family = family};
        cm_listen(id);
        CHECK(!id->verbs);
        local_address = own;
    } else {
        cm_resolve(id);
    }
    struct end *e = cm_join(id, SHAPE(), PARAM());
    CHECK(same_host(rdma_get_local_addr(e->id), &local_address));
    works(e);
}

CASE(an_ipv4_wildcard_listener, ANY) { check_wildcard(AF_INET); }
CASE(an_ipv6_wildcard_listener_takes_ipv4, IB_CM | IPV6) { check_wildcard(AF_INET6); }

CASE(one_listener_takes_many_connections, ANY)
{
    struct rdma_cm_id *listener = server ? cm_prepare(RDMA_PS_TCP) : NULL;
    struct end *ends[20];
    REPEAT(i, COUNT(ends)) {
        if (client) {
            ends[i] = make_end(SHAPE(), cm_prepare(RDMA_PS_TCP));
        } else if (i) {
            uint16_t port = rdma_get_src_port(listener);
            TELL(port);
        }
    }
    /* All are in flight at once, so the server learns which is which from the private data. */
    for (uint8_t i = 0; client && i < COUNT(ends); i++)
        OK(rdma_connect(ends[i]->id, PARAM(.private_data = &i, .private_data_len = 1)));
    REPEAT(i, server ? COUNT(ends) : 0) {
        struct cm_event request = cm_event(CONNECT_REQUEST);
        ends[request.data[0]] = make_end(SHAPE(), request.event.id);
    }
    REPEAT(i, server ? COUNT(ends) : 0)
        OK(rdma_accept(ends[i]->id, PARAM()));
    REPEAT(i, COUNT(ends))
        cm_event(ESTABLISHED);
    EACH(e, ends)
        works(*e);
}

CASE(the_server_may_speak_first, ANY)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    struct end *e = make_end(SHAPE(), client ? id : cm_event(CONNECT_REQUEST).event.id);
    post_receive(e, 1, 0, 100);
    OK((client ? rdma_connect : rdma_accept)(e->id, PARAM()));
    cm_event(ESTABLISHED);
    if (server)
        perform(e, IBV_WR_SEND); /* an empty message as the last step of the handshake */
    else
        EQ(received(e, 1).byte_len, 0);
    stays_empty(e->recv_cq);
}

/* The IB CM has no length field, so it delivers `field` bytes padded with zeros. */
static void check_private_data(const struct cm_event *event, size_t length, size_t field)
{
    EQ(event->length, has(IB_CM) ? field : length);
    FILLED(event->data, length, 1);
    UNIFORM(event->data + length, event->length - length, 0);
}

static void exchange_private_data(uint8_t request, uint8_t reply)
{
    uint8_t data[255];
    fill(data, sizeof data, 1);
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        make_end(SHAPE(), id);
        OK(rdma_connect(id, PARAM(.private_data = data, .private_data_len = request)));
        struct cm_event established = cm_event(ESTABLISHED);
        check_private_data(&established, reply, 196);
    } else {
        struct cm_event event = cm_event(CONNECT_REQUEST);
        check_private_data(&event, request, 56);
        make_end(SHAPE(), event.event.id);
        OK(rdma_accept(event.event.id,
                       PARAM(.private_data = reply ? data : NULL, .private_data_len = reply)));
        cm_event(ESTABLISHED);
    }
}

CASE(the_most_private_data, ANY) { exchange_private_data(56, 196); }
CASE(a_little_private_data, ANY) { exchange_private_data(5, 3); }
CASE(no_private_data, ANY) { exchange_private_data(0, 0); }

CASE(too_much_private_data, IB_CM)
{
    static const uint8_t data[255];
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        make_end(SHAPE(), id);
        FAILS_WITH(rdma_connect(id, PARAM(.private_data = data, .private_data_len = 57)), EINVAL);
    }
    id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        make_end(SHAPE(), id);
        OK(rdma_connect(id, PARAM()));
    } else {
        id = make_end(SHAPE(), cm_event(CONNECT_REQUEST).event.id)->id;
        FAILS_WITH(rdma_reject(id, data, 149), EINVAL);
        FAILS_WITH(rdma_accept(id, PARAM(.private_data = data, .private_data_len = 197)), EINVAL);
    }
}

enum { REJ_TIMEOUT = 4, REJ_INVALID_SERVICE_ID = 8, REJ_CONSUMER = 28 };

static struct end *connecting(struct rdma_cm_id *id)
{
    struct end *e = make_end(SHAPE(), id);
    OK(rdma_connect(id, PARAM()));
    return e;
}

CASE(rejection_carries_private_data, ANY)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        struct end *e = connecting(id);
        struct cm_event rejection = cm_event(REJECTED);
        CHECK(has(IWARP) || rejection.event.status == REJ_CONSUMER);
        CHECK(has(IWARP) || state_of(e) == IBV_QPS_ERR);
        check_private_data(&rejection, 100, 148);
    } else {
        uint8_t data[100];
        fill(data, sizeof data, 1);
        id = cm_event(CONNECT_REQUEST).event.id;
        OK(rdma_reject(id, data, sizeof data));
        OK(rdma_destroy_id(id));
    }
}

CASE(a_closed_port_rejects, IB_CM)
{
    works(cm_pair(PARAM())); /* so that a CM is running there */
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (server)
        OK(rdma_destroy_id(id));
    barrier();
    if (client) {
        connecting(id);
        EQ(cm_event(REJECTED).event.status, REJ_INVALID_SERVICE_ID);
    }
}

CASE(destroying_a_request_rejects_it, IB_CM)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        connecting(id);
        EQ(cm_event(REJECTED).event.status, REJ_CONSUMER);
    } else {
        OK(rdma_destroy_id(cm_event(CONNECT_REQUEST).event.id));
    }
}

CASE(destroying_a_listener_rejects_unread_requests, IB_CM)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        connecting(id);
        cm_event(REJECTED);
    } else {
        CHECK(readable(cm_channel()->fd, TIME_LIMIT * 1000));
        OK(rdma_destroy_id(id));
        no_cm_event();
    }
}

CASE(a_client_that_gives_up_rejects, IB_CM)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        connecting(id);
        barrier();
        destroy_ends();
        barrier();
    } else {
        id = make_end(SHAPE(), cm_event(CONNECT_REQUEST).event.id)->id;
        barrier();
        barrier();
        /* Linux reports nothing about a request before it is accepted. */
        no_cm_event();
        if (!rdma_accept(id, PARAM())) {
            /* The rejection was still on its way. */
            EQ(cm_event(REJECTED).event.status, REJ_TIMEOUT);
        } else {
            EQ(errno, EINVAL);
            no_cm_event();
        }
    }
}

struct depths {
    uint8_t responder, initiator;
};

#define DEPTHS_ARE(responder_, initiator_, expected)                                               \
    (EQ(responder_, (expected).responder), EQ(initiator_, (expected).initiator))

static struct depths swapped(struct depths depths)
{
    return (struct depths){depths.initiator, depths.responder};
}

/*
 * Each side passes `given`, or NULL, which must stand for `request` and `reply`. Arguments
 * describe the caller and events the receiver, and the reply settles both QPs.
 */
static struct end *negotiate(const struct depths *given, struct depths request, struct depths reply)
{
    struct rdma_conn_param *param = PARAM();
    if (given) {
        param->responder_resources = given->responder;
        param->initiator_depth = given->initiator;
    }
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (server) {
        struct rdma_cm_event event = cm_event(CONNECT_REQUEST).event;
        DEPTHS_ARE(event.param.conn.responder_resources, event.param.conn.initiator_depth,
                   swapped(request));
        id = event.id;
    }
    struct end *e = make_end(SHAPE(), id);
    OK((client ? rdma_connect : rdma_accept)(id, given ? param : NULL));
    struct rdma_conn_param established = cm_event(ESTABLISHED).event.param.conn;
    struct depths ours = client ? swapped(reply) : reply;
    if (client)
        DEPTHS_ARE(established.responder_resources, established.initiator_depth, ours);
    DEPTHS_ARE(query(e).max_dest_rd_atomic, query(e).max_rd_atomic, ours);
    swap_cards(e);
    REPEAT(i, ours.initiator < 20 ? ours.initiator : 20u)
        post(e, IBV_WR_RDMA_READ, .id = i, .length = 2000);
    REPEAT(i, ours.initiator < 20 ? ours.initiator : 20u)
        sent(e, i);
    barrier();
    return e;
}

static struct end *negotiate_exactly(struct depths request, struct depths reply)
{
    return negotiate(client ? &request : &reply, request, reply);
}

static struct depths device_depths(void)
{
    struct ibv_device_attr limits;
    struct depths theirs;
    OK(ibv_query_device(device(), &limits));
    struct depths ours = {limits.max_qp_rd_atom, limits.max_qp_init_rd_atom};
    TELL(ours);
    HEAR(theirs);
    return client ? ours : theirs;
}

CASE(asymmetric_read_depths, ANY)
{
    negotiate_exactly((struct depths){16, 4}, (struct depths){2, 8});
}

CASE(only_the_server_reads, IB_CM)
{
    negotiate_exactly((struct depths){16, 0}, (struct depths){0, 8});
}

CASE(the_reply_may_exceed_the_request, IB_CM)
{
    negotiate_exactly((struct depths){1, 1}, (struct depths){4, 8});
}

CASE(reads_are_disabled_without_initiator_depth, IB_CM)
{
    struct end *e = negotiate_exactly((struct depths){0, 0}, (struct depths){0, 0});
    EQ(query(e).qp_access_flags & REMOTE_ACCESS, IBV_ACCESS_REMOTE_WRITE);
    works(e);
}

CASE(the_greatest_depth_means_the_request_on_accept, ANY)
{
    struct depths request = {8, 2}, most = {RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH};
    negotiate(client ? &request : &most, request, swapped(request));
}

CASE(the_greatest_depth_means_the_devices_on_connect, ANY)
{
    struct depths reply = {4, 2}, most = {RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH};
    negotiate(client ? &most : &reply, device_depths(), reply);
}

CASE(null_parameters_mean_the_most, EXACT)
{
    struct depths most = device_depths();
    struct end *e = negotiate(NULL, most, swapped(most));
    CHECK(has(IWARP) || (query(e).retry_cnt == 7 && query(e).rnr_retry == 7));
}

CASE(depths_beyond_the_device_are_refused, ANY)
{
    struct depths most = device_depths();
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (server)
        return;
    FAILS_WITH(rdma_connect(id, NULL), EINVAL); /* there is no QP yet */
    make_end(SHAPE(), id);
    FAILS_WITH(rdma_connect(id, PARAM(.responder_resources = most.responder + 1)), EINVAL);
    FAILS_WITH(rdma_connect(id, PARAM(.initiator_depth = most.initiator + 1)), EINVAL);
}

CASE(rnr_retry_programs_the_peer_and_retry_both, IB_CM)
{
    struct end *e =
        cm_pair(PARAM(.rnr_retry_count = client ? 5 : 0, .retry_count = client ? 3 : 1));
    EQ(query(e).rnr_retry, client ? 0 : 5);
    EQ(query(e).retry_cnt, 3);
    EQ(query(e).min_rnr_timer, 0);
    barrier();
    if (client) {
        post(e, IBV_WR_SEND, .id = 1);
        send_ends(e, 1, IBV_WC_RNR_RETRY_EXC_ERR);
    }
}

CASE(retry_counts_are_clamped, IB_CM)
{
    struct end *e = cm_pair(PARAM(.rnr_retry_count = 8, .retry_count = 200));
    CHECK(query(e).rnr_retry == 7 && query(e).retry_cnt == 7);
}

CASE(the_ack_timeout_option_reaches_the_qp, IB_CM)
{
    uint8_t timeout = 12;
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    struct end *e = cm_join(id, SHAPE(), PARAM());
    CHECK(server || query(e).timeout == timeout);
}

static void follow_cm(struct rdma_cm_id *id, struct end *e, enum ibv_qp_state last)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= last; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask;
        OK(rdma_init_qp_attr(id, &attr, &mask));
        OK(ibv_modify_qp(e->qp, &attr, mask));
    }
}

/* As UCX does it. */
CASE(programs_may_own_their_qps, IB_CM)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    struct end *e = lone_end();
    swap_cards(e);
    if (client) {
        OK(rdma_connect(id, PARAM(.qp_num = e->qp->qp_num)));
        EQ(cm_event(CONNECT_RESPONSE).event.param.conn.qp_num, e->peer.qpn);
        follow_cm(id, e, IBV_QPS_RTS);
        OK(rdma_establish(id));
    } else {
        struct rdma_cm_event request = cm_event(CONNECT_REQUEST).event;
        EQ(request.param.conn.qp_num, e->peer.qpn);
        follow_cm(request.id, e, IBV_QPS_RTS);
        OK(rdma_accept(request.id, PARAM(.qp_num = e->qp->qp_num)));
        cm_event(ESTABLISHED);
    }
    works(e);
}

CASE(vendor_options_reach_the_peer, IB_CM)
{
    struct ibv_ece ece = {.vendor_id = 0x123456, .options = 77};
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        OK(rdma_set_local_ece(id, &ece));
        OK(rdma_connect(id, PARAM(.qp_num = 99)));
        EQ(cm_event(REJECTED).event.status, 35);
    } else {
        struct ibv_ece heard;
        id = cm_event(CONNECT_REQUEST).event.id;
        OK(rdma_get_remote_ece(id, &heard));
        CHECK(heard.vendor_id == ece.vendor_id && heard.options == ece.options);
        OK(rdma_reject_ece(id, NULL, 0));
    }
}

CASE(a_notification_stands_in_for_the_rtu, IB_CM)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (client) {
        OK(rdma_connect(id, PARAM(.qp_num = 99)));
        cm_event(CONNECT_RESPONSE);
        return;
    }
    id = make_end(SHAPE(), cm_event(CONNECT_REQUEST).event.id)->id;
    OK(rdma_accept(id, PARAM()));
    OK(rdma_notify(id, IBV_EVENT_COMM_EST));
    cm_event(ESTABLISHED);
    FAILS_WITH(rdma_notify(id, IBV_EVENT_COMM_EST), EISCONN);
}

CASE(an_id_gives_its_srq_to_its_qp, SOLO)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(id, LOCAL));
    OK(rdma_create_srq(id, NULL, &(struct ibv_srq_init_attr){.attr = {8, 1}}));
    struct ibv_qp_init_attr attr = {.cap = {1, 8, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    OK(rdma_create_qp(id, NULL, &attr));
    CHECK(id->qp->srq == id->srq && id->srq->pd == id->pd && id->recv_cq->cq_context == id);
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    CHECK(!id->qp && !id->srq && !id->recv_cq && !id->send_cq_channel);
    OK(rdma_destroy_id(id));
}

/* rdma_getaddrinfo, rdma_create_ep and the helpers of rdma_verbs.h, with no event channel. */
CASE(synchronous_endpoints, ANY)
{
    char host[INET_ADDRSTRLEN], message[64];
    struct sockaddr_in *address = (struct sockaddr_in *)(server ? &local_address : &peer_address);
    struct rdma_addrinfo hints = {.ai_flags = server ? RAI_PASSIVE : 0,
                                  .ai_port_space = RDMA_PS_TCP},
                         *info;
    OK(rdma_getaddrinfo(inet_ntop(AF_INET, &address->sin_addr, host, sizeof host), "7471", &hints,
                        &info));
    struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_cm_id *first, *id;
    OK(rdma_create_ep(&first, info, NULL, &attr));
    rdma_freeaddrinfo(info);
    if (server)
        OK(rdma_listen(first, 1));
    barrier();
    id = first;
    if (server)
        OK(rdma_get_request(first, &id));
    struct ibv_mr *mr = MADE(rdma_reg_msgs(id, message, sizeof message));
    OK(rdma_post_recv(id, message, message, sizeof message, mr));
    OK((client ? rdma_connect : rdma_accept)(id, PARAM()));

    struct ibv_wc wc;
    if (client) {
        fill(message, sizeof message, 1);
        OK(rdma_post_send(id, message, message, sizeof message, mr, 0));
    }
    EQ((client ? rdma_get_send_comp : rdma_get_recv_comp)(id, &wc), 1);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == (uintptr_t)message);
    FILLED(message, sizeof message, 1);
    barrier();
    OK(rdma_disconnect(id));
    OK(rdma_dereg_mr(mr));
    rdma_destroy_ep(id);
    if (server)
        rdma_destroy_ep(first);
}

CASE(a_synchronous_rejection_is_econnrefused, IB_CM)
{
    struct rdma_cm_id *id;
    if (server) {
        cm_prepare(RDMA_PS_TCP);
        OK(rdma_reject(cm_event(CONNECT_REQUEST).event.id, NULL, 0));
        return;
    }
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    cm_resolve(id);
    make_end(SHAPE(), id);
    FAILS_WITH(rdma_connect(id, PARAM()), ECONNREFUSED);
}

#define DATAGRAM_SHAPE SHAPE(.type = IBV_QPT_UD, .qkey = RDMA_UDP_QKEY)

static void check_sidr(void)
{
    uint8_t data[180];
    fill(data, sizeof data, 1);
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_UDP);
    struct end *e;
    if (client) {
        e = make_end(DATAGRAM_SHAPE, id);
        OK(rdma_connect(id, PARAM(.private_data = data, .private_data_len = 180)));
        struct cm_event reply = cm_event(ESTABLISHED);
        check_private_data(&reply, 100, 136);
        swap_cards(e);
        EQ(reply.event.param.ud.qp_num, e->peer.qpn);
        EQ(reply.event.param.ud.qkey, RDMA_UDP_QKEY);
        e->ah = MADE(ibv_create_ah(e->pd, &reply.event.param.ud.ah_attr));
        perform(e, IBV_WR_SEND, .length = 10);
    } else {
        struct cm_event request = cm_event(CONNECT_REQUEST);
        check_private_data(&request, 180, 180);
        e = make_end(DATAGRAM_SHAPE, request.event.id);
        post_receive(e, 1, 0, 100);
        OK(rdma_accept(e->id, PARAM(.private_data = data, .private_data_len = 100)));
        swap_cards(e);
        EQ(received(e, 1).src_qp, e->peer.qpn);
    }
    no_cm_event();
}

CASE(sidr_finds_a_datagram_service, IB_CM | UD) { check_sidr(); }

CASE(sidr_over_ipv6, IB_CM | UD | IPV6)
{
    use_ipv6();
    check_sidr();
}

CASE(sidr_failures_are_unreachable, IB_CM | UD)
{
    enum { UNSUPPORTED = 1, REJECTED = 2 };
    for (int status = REJECTED; status >= UNSUPPORTED; status--) {
        struct rdma_cm_id *id = cm_prepare(RDMA_PS_UDP);
        if (server && status == UNSUPPORTED)
            OK(rdma_destroy_id(id));
        barrier();
        if (client) {
            OK(rdma_connect(make_end(DATAGRAM_SHAPE, id)->id, PARAM()));
            EQ(cm_event(UNREACHABLE).event.status, status);
        } else if (status == REJECTED) {
            OK(rdma_reject(cm_event(CONNECT_REQUEST).event.id, NULL, 0));
        }
    }
}
