/* FLUSH and ATOMIC WRITE (IBTA annex A19). */
#include "suite.h"

#include <stddef.h>

/* Headers before rdma-core 45 lack FLUSH. */
enum { WITH_FLUSH = 1 << 11, WC_FLUSH = 8, MAY_FLUSH = 1 << 8, MAY_PERSIST = 1 << 9 };
enum { GLOBAL = 1, PERSISTENT = 2 };
enum { RANGE, WHOLE_REGION };
typedef void flush_function(struct ibv_qp_ex *, uint32_t rkey, uint64_t addr, size_t length,
                            uint8_t placement, uint8_t level);

#define WORD "12345678"

static struct ibv_qp_ex *begin(struct end *e, uint64_t id)
{
    struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(e->qp));
    ibv_wr_start(qp);
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
}

static void atomic_write(struct end *e, uint64_t id, size_t to)
{
    struct ibv_qp_ex *qp = begin(e, id);
    ibv_wr_atomic_write(qp, e->peer.rkey, e->peer.address + to, WORD);
    OK(ibv_wr_complete(qp));
}

static void flush(struct end *e, uint64_t id, size_t length, int placement, int level)
{
    struct ibv_qp_ex *qp = begin(e, id);
    flush_function *function;
    memcpy(&function, (char *)qp + offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof function,
           sizeof function);
    function(qp, e->peer.rkey, e->peer.address, length, placement, level);
    OK(ibv_wr_complete(qp));
}

/* The server's QP and region get the given rights beyond the usual ones. */
static struct end *flushing_pair(int of_qp, int of_region)
{
    struct end *e = pair(.wr_api = client, .access = REMOTE_ACCESS | of_qp,
                         .more_operations = WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE);
    OK(ibv_dereg_mr(e->mr));
    e->mr = MADE(ibv_reg_mr(e->pd, e->buf, e->shape.size, FULL_ACCESS | of_region));
    advertise(e, e->mr);
    return e;
}

CASE(write_flush_and_atomic_write_commit_in_order, EXACT | MANUAL)
{
    const size_t length = 20 * KIB;
    struct end *e = flushing_pair(MAY_FLUSH, MAY_FLUSH);
    if (client) {
        fill(e->buf, length, 1);
        post(e, IBV_WR_RDMA_WRITE, .id = 1, .length = length);
        flush(e, 2, length, GLOBAL, RANGE);
        flush(e, 3, MIB, GLOBAL, WHOLE_REGION);
        atomic_write(e, 4, length);
        sent(e, 1);
        EQ(sent(e, 2).opcode, WC_FLUSH);
        sent(e, 3);
        EQ(sent(e, 4).opcode, IBV_WC_ATOMIC_WRITE);
    } else {
        UNTIL(__atomic_load_n((uint64_t *)(e->buf + length), __ATOMIC_ACQUIRE) != UINT64_MAX);
        OK(memcmp(e->buf + length, WORD, 8));
        FILLED(e->buf, length, 1);
    }
    works(e);
}

CASE(a_flush_needs_its_rights_and_its_range, EXACT | MANUAL)
{
    static const struct {
        int of_qp, of_region, placement;
        size_t length;
        enum ibv_wc_status status;
    } refusals[] = {
        {0, MAY_FLUSH, GLOBAL, 8, IBV_WC_REM_INV_REQ_ERR},
        {MAY_FLUSH, 0, GLOBAL, 8, IBV_WC_REM_ACCESS_ERR},
        {MAY_FLUSH, MAY_FLUSH, GLOBAL, MIB, IBV_WC_REM_ACCESS_ERR},
        {MAY_PERSIST, MAY_FLUSH, PERSISTENT, 8, IBV_WC_REM_ACCESS_ERR},
    };
    EACH(refusal, refusals) {
        doing("refusal %td", refusal - refusals);
        struct end *e = flushing_pair(refusal->of_qp, refusal->of_region);
        NULL_WITH(ibv_reg_mr(e->pd, e->buf, 8, MAY_PERSIST), EOPNOTSUPP);
        if (client) {
            flush(e, 1, refusal->length, refusal->placement, RANGE);
            send_ends(e, 1, refusal->status);
        }
        barrier();
    }
}

CASE(an_atomic_write_must_be_aligned_and_in_range, EXACT | MANUAL)
{
    REPEAT(aligned, 2) {
        struct end *e = flushing_pair(0, 0);
        if (client) {
            atomic_write(e, 1, aligned ? e->shape.size : 4);
            send_ends(e, 1, aligned ? IBV_WC_REM_ACCESS_ERR : IBV_WC_REM_INV_REQ_ERR);
        }
        barrier();
        PRISTINE(e->buf, e->shape.size);
    }
}
