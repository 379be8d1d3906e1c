/* Finding addresses and devices, and the other calls of RDMACM_1.4. */
#include "suite.h"

enum { ADDRINFO_RESOLVED = 16, ADDRINFO_ERROR, USER };

CASE(a_lookup_ends_in_an_event, EXACT | SOLO)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    struct rdma_addrinfo hints = {.ai_flags = RAI_NUMERICHOST}, *found;
    FAILS_WITH(NEWER(rdma_query_addrinfo)(id, &found), ENOENT);
    OK(NEWER(rdma_resolve_addrinfo)(id, "no address", "7", &hints));
    CHECK(expect_cm_event(HERE, cm_channel(), (int)ADDRINFO_ERROR).event.status);
    OK(NEWER(rdma_resolve_addrinfo)(id, "127.0.0.1", "7", &hints));
    FAILS_WITH(NEWER(rdma_resolve_addrinfo)(id, "127.0.0.1", "7", &hints), EBUSY);
    expect_cm_event(HERE, cm_channel(), (int)ADDRINFO_RESOLVED);
    OK(NEWER(rdma_query_addrinfo)(id, &found));
    EQ(ntohs(((struct sockaddr_in *)found->ai_dst_addr)->sin_port), 7);
    rdma_freeaddrinfo(found);
}

CASE(a_program_can_post_its_own_event, EXACT | SOLO)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    const uint64_t value = 0x1122334455667788;
    FAILS_WITH(NEWER(rdma_write_cm_event)(id, RDMA_CM_EVENT_ESTABLISHED, 0, value), EINVAL);
    OK(NEWER(rdma_write_cm_event)(id, USER, -5, value));
    struct rdma_cm_event event = expect_cm_event(HERE, cm_channel(), (int)USER).event;
    CHECK(event.id == id && event.status == -5 && !memcmp(&event.param, &value, sizeof value));
}

CASE(loopback_gives_a_device_late_on_a_port_with_other_addresses, EXACT | WIRE)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    struct sockaddr_in loopback = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    OK(rdma_bind_addr(id, (struct sockaddr *)&loopback));
    CHECK(!id->verbs && rdma_get_src_port(id));
    OK(rdma_listen(id, 1));
    CHECK(id->verbs);
}
