/*
 * A server that speaks first. It sends "hello" on each connection the moment that it has accepted,
 * and offers its buffer for Reads and Writes: the private data is the address and the key.
 *
 * usage: greeter ADDRESS PORT
 */
#include <endian.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static char buffer[64] = "hello";

static void greet(struct rdma_cm_id *id, const struct ibv_mr *mr)
{
    struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    MUST(!rdma_create_qp(id, mr->pd, &attr));
    uint64_t offer[] = {htobe64((uintptr_t)buffer), htobe64(mr->rkey)};
    struct rdma_conn_param param = {offer, sizeof offer, .responder_resources = 1};
    MUST(!rdma_accept(id, &param));
    struct ibv_sge sge = {(uintptr_t)buffer, 5, mr->lkey};
    struct ibv_send_wr send = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    MUST(!ibv_post_send(id->qp, &send, &bad));
    puts("greeted");
}

int main(int argc, char **argv)
{
    struct rdma_addrinfo hints = {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP}, *info;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *listener;
    setlinebuf(stdout);
    MUST(argc == 3 && channel && !rdma_getaddrinfo(argv[1], argv[2], &hints, &info));
    MUST(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    MUST(!rdma_bind_addr(listener, info->ai_src_addr) && !rdma_listen(listener, 8));
    struct ibv_mr *mr =
        ibv_reg_mr(ibv_alloc_pd(listener->verbs), buffer, sizeof buffer,
                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
    MUST(mr);
    for (struct rdma_cm_event *next; !rdma_get_cm_event(channel, &next);) {
        struct rdma_cm_event event = *next;
        rdma_ack_cm_event(next);
        printf("%s %d\n", rdma_event_str(event.event), event.status);
        if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            greet(event.id, mr);
        } else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
            rdma_destroy_qp(event.id);
            rdma_destroy_id(event.id);
        }
    }
    return 1;
}
