/* What programs get away with on the processors that they run on. */
#include "suite.h"

CASE(a_scatter_list_may_lie_at_any_address, ANY)
{
    struct end *e = pair();
    const struct ibv_sge entry = span(e, 0, 100);
    _Alignas(8) char packed[1 + sizeof entry];
    struct ibv_sge *list = memcpy(packed + 1, &entry, sizeof entry);
    struct ibv_recv_wr receive = {.sg_list = list, .num_sge = 1}, *bad;
    if (server)
        EQ(ibv_post_recv(e->qp, &receive, &bad), 0);
    barrier();
    struct ibv_wc wc;
    if (client) {
        fill(e->buf, 100, 1);
        struct ibv_sge storage;
        struct ibv_send_wr *unsent,
            send = request(e, (struct work){.opcode = IBV_WR_SEND, .length = 100}, &storage);
        send.sg_list = list;
        EQ(ibv_post_send(e->qp, &send, &unsent), 0);
    }
    UNTIL(ibv_poll_cq(client ? e->send_cq : e->recv_cq, 1, &wc) == 1);
    EQ(wc.status, IBV_WC_SUCCESS);
    FILLED(e->buf, 100, 1);
}
