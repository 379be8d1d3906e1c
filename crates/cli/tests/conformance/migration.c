/* Automatic path migration, set up by hand. */
#include "suite.h"

#define LOAD (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define ALT_TIMEOUT 16
#define migration_of(e) (query(e).path_mig_state)

/* Both sides call it: the attributes that rearm a QP for the path between their `port`s. */
static struct ibv_qp_attr alternate(uint8_t port)
{
    union ibv_gid ours, theirs;
    OK(ibv_query_gid(device(), port, 0, &ours));
    TELL(ours);
    HEAR(theirs);
    struct ibv_port_attr attr;
    uint16_t dlid;
    OK(ibv_query_port(device(), port, &attr));
    TELL(attr.lid);
    HEAR(dlid);
    return (struct ibv_qp_attr){
        .path_mig_state = IBV_MIG_REARM,
        .alt_ah_attr = {.is_global = has(ROCE),
                        .grh = {.dgid = theirs, .hop_limit = 64},
                        .dlid = dlid,
                        .port_num = port},
        .alt_port_num = port,
        .alt_timeout = ALT_TIMEOUT,
    };
}

static int set_migration(struct end *e, enum ibv_mig_state state)
{
    struct ibv_qp_attr attr = {.path_mig_state = state};
    return ibv_modify_qp(e->qp, &attr, IBV_QP_PATH_MIG_STATE);
}

static void rearm(struct end *e, uint8_t port)
{
    struct ibv_qp_attr attr = alternate(port);
    OK(ibv_modify_qp(e->qp, &attr, LOAD));
    barrier();
}

static void arm(struct end *e, uint8_t port)
{
    rearm(e, port);
    works(e);
    EQ(migration_of(e), IBV_MIG_ARMED);
    barrier();
}

static void has_migrated(struct end *e, uint8_t port)
{
    async_event(e, IBV_EVENT_PATH_MIG, e->qp);
    struct ibv_qp_attr attr = query(e);
    EQ(attr.path_mig_state, IBV_MIG_MIGRATED);
    EQ(attr.port_num, port);
    EQ(attr.ah_attr.port_num, port);
    EQ(attr.timeout, ALT_TIMEOUT);
    CHECK(!memcmp(&attr.ah_attr.grh.dgid, &attr.alt_ah_attr.grh.dgid, sizeof(union ibv_gid)));
    EQ(attr.ah_attr.dlid, attr.alt_ah_attr.dlid);
}

CASE(the_capability_tells_the_truth, SOLO)
{
    struct ibv_device_attr attr;
    OK(ibv_query_device(device(), &attr));
    EQ(!!(attr.device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG), !has(IWARP));
}

static void migrate_back_and_forth(enum ibv_qp_type type)
{
    struct end *e = pair(.type = type);
    REPEAT(turn, 4) {
        uint8_t port = 2 - turn % 2;
        doing("turn %u", turn);
        arm(e, port);
        /* A UC QP follows only on a message, and the client speaks first. */
        if (turn < 2 || type == IBV_QPT_UC ? client : server) {
            OK(set_migration(e, IBV_MIG_MIGRATED));
            EQ(query(e).port_num, port);
        }
        works(e);
        has_migrated(e, port);
    }
    no_async_event(e);
}

CASE(rc_migrates_on_request_and_rearms, PATHS) { migrate_back_and_forth(IBV_QPT_RC); }
CASE(uc_migrates_on_request_and_rearms, PATHS) { migrate_back_and_forth(IBV_QPT_UC); }

CASE(the_path_may_come_with_rtr_and_rearm_with_rts, PATHS)
{
    struct end *e = lone_end();
    swap_cards(e);
    raise_to(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr, path = alternate(2);
    int mask = step_to(e, IBV_QPS_RTR, &attr);
    attr.alt_ah_attr = path.alt_ah_attr, attr.alt_port_num = 2, attr.alt_timeout = ALT_TIMEOUT;
    OK(ibv_modify_qp(e->qp, &attr, mask | IBV_QP_ALT_PATH));
    mask = step_to(e, IBV_QPS_RTS, &attr);
    attr.path_mig_state = IBV_MIG_REARM;
    OK(ibv_modify_qp(e->qp, &attr, mask | IBV_QP_PATH_MIG_STATE));
    barrier();
    no_async_event(e);
    attr = query(e);
    EQ(attr.path_mig_state, IBV_MIG_REARM);
    EQ(attr.alt_port_num, 2);
    EQ(attr.alt_timeout, ALT_TIMEOUT);
    barrier();
    /* A Write alone arms both, whichever route it would like to take. */
    if (client)
        perform(e, IBV_WR_RDMA_WRITE, .length = 20 * KIB);
    barrier();
    EQ(migration_of(e), IBV_MIG_ARMED);
    barrier();
    OK(move_to(e, IBV_QPS_RESET));
    EQ(migration_of(e), IBV_MIG_MIGRATED);
}

CASE(one_end_alone_does_not_arm, PATHS)
{
    struct end *e = pair();
    struct ibv_qp_attr attr = alternate(2);
    if (client)
        OK(ibv_modify_qp(e->qp, &attr, LOAD));
    works(e);
    EQ(migration_of(e), client ? IBV_MIG_REARM : IBV_MIG_MIGRATED);
}

CASE(the_alternate_may_be_the_current_path, PATHS)
{
    struct end *e = pair();
    arm(e, 1);
    if (client)
        OK(set_migration(e, IBV_MIG_MIGRATED));
    works(e);
    has_migrated(e, 1);
}

CASE(bad_attributes_change_nothing, PATHS)
{
    struct end *e = pair(), *datagrams = lone_end(.type = IBV_QPT_UD);
    struct ibv_qp_attr good = alternate(2), bad[] = {good, good, good, good, good, good};
    bad[0].alt_port_num = 1;
    bad[1].alt_port_num = bad[1].alt_ah_attr.port_num = 3;
    bad[2].alt_pkey_index = 1;
    bad[3].alt_timeout = 32;
    bad[4].alt_ah_attr.is_global = 1;
    bad[4].alt_ah_attr.grh.sgid_index = 200;
    bad[5].path_mig_state = IBV_MIG_ARMED;
    EACH(attr, bad) {
        doing("bad[%td]", attr - bad);
        EQ(ibv_modify_qp(e->qp, attr, LOAD), EINVAL);
    }
    EQ(set_migration(e, IBV_MIG_REARM), EINVAL);
    EQ(migration_of(e), IBV_MIG_MIGRATED);
    EQ(query(e).alt_port_num, 0);
    raise_to(datagrams, IBV_QPS_RTS);
    EQ(ibv_modify_qp(datagrams->qp, &good, LOAD), EINVAL);
}

CASE(work_under_way_survives, PATHS)
{
    enum { ROUNDS = 8, LENGTH = 256 * KIB };
    struct end *e = pair(.size = 3 * LENGTH);
    if (server)
        memset(e->buf + LENGTH, 0, 8);
    arm(e, 2);
    if (client) {
        fill(e->buf, LENGTH, 7);
        REPEAT(i, ROUNDS) {
            post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = LENGTH);
            post(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 2, .at = 2 * LENGTH + 8 * i, .to = LENGTH,
                 .length = 8, .compare_add = 1);
            post(e, IBV_WR_RDMA_READ, .id = 3, .at = LENGTH, .length = LENGTH);
        }
        OK(set_migration(e, IBV_MIG_MIGRATED));
        REPEAT(i, ROUNDS) {
            sent(e, 1), sent(e, 2), sent(e, 3);
            EQ(((uint64_t *)(e->buf + 2 * LENGTH))[i], i);
        }
        FILLED(e->buf + LENGTH, LENGTH, 7);
    }
    has_migrated(e, 2);
}

CASE(exhausted_retries_lead_to_the_other_path_and_then_to_failure, PATHS)
{
    specified_timeouts();
    struct end *e = pair(.timeout = 14, .retry = 1);
    arm(e, 2);
    if (server)
        OK(move_to(e, IBV_QPS_ERR));
    barrier();
    if (client) {
        post(e, IBV_WR_SEND, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
        has_migrated(e, 2);
    }
}

CASE(a_request_by_another_path_is_refused, PATHS)
{
    specified_timeouts();
    struct end *e = pair(.timeout = 14, .retry = 1);
    struct ibv_qp_attr first = alternate(1), second = alternate(2);
    OK(ibv_modify_qp(e->qp, client ? &second : &first, LOAD));
    /* The server expects the client's first address at its own second. */
    first.alt_port_num = first.alt_ah_attr.port_num = 2;
    if (server)
        OK(ibv_modify_qp(e->qp, &first, IBV_QP_ALT_PATH));
    barrier();
    works(e);
    if (client) {
        OK(set_migration(e, IBV_MIG_MIGRATED));
        post(e, IBV_WR_SEND, .id = 1, .length = 8);
        send_ends(e, 1, IBV_WC_RETRY_EXC_ERR);
    } else {
        async_event(e, IBV_EVENT_PATH_MIG_ERR, e->qp);
        EQ(migration_of(e), IBV_MIG_ARMED);
        EQ(state_of(e), IBV_QPS_RTS);
    }
}

CASE(the_cm_follows_a_migration, PATHS)
{
    struct end *e = cm_pair(PARAM());
    arm(e, 2);
    if (server)
        OK(set_migration(e, IBV_MIG_MIGRATED));
    has_migrated(e, 2);
    OK(rdma_notify(e->id, IBV_EVENT_PATH_MIG));
    works(e);
    if (client)
        OK(rdma_disconnect(e->id));
    else
        cm_event(DISCONNECTED), OK(rdma_disconnect(e->id));
    if (client)
        EQ(cm_event(DISCONNECTED).event.status, 0);
}
