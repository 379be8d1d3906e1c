/*
 * What the two examples share: a sender passes ten numbered records to a receiver that stores them.
 * See docs/faults.md for how to run them.
 */
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RECORDS 10
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct rdma_cm_id *id;
/* A receive is posted for each, in order. */
static int inbox[RECORDS];

/* Connects. Returns whether this is the sender. */
static bool join(int argc, char **argv)
{
    if (argc != 4 || (strcmp(argv[1], "send") && strcmp(argv[1], "store"))) {
        fprintf(stderr, "usage: %s store|send ADDRESS PORT\n", argv[0]);
        exit(2);
    }
    bool sends = !strcmp(argv[1], "send");
    struct rdma_addrinfo *info;
    struct rdma_addrinfo hints = {.ai_flags = sends ? 0 : RAI_PASSIVE,
                                  .ai_port_space = RDMA_PS_TCP};
    struct ibv_qp_init_attr attr = {.cap = {RECORDS, RECORDS, 1, 1, sizeof(int)}, .sq_sig_all = 1};
    MUST(!rdma_getaddrinfo(argv[2], argv[3], &hints, &info));
    MUST(!rdma_create_ep(&id, info, NULL, &attr));
    if (!sends)
        MUST(!rdma_listen(id, 1) && !rdma_get_request(id, &id));
    struct ibv_mr *mr = rdma_reg_msgs(id, inbox, sizeof inbox);
    MUST(mr);
    for (int i = 0; i < RECORDS; i++)
        MUST(!rdma_post_recv(id, NULL, &inbox[i], sizeof(int), mr));
    MUST(!(sends ? rdma_connect : rdma_accept)(id, NULL));
    return sends;
}

/* Waits for a completion. Returns false if it is an error, or the peer has gone. */
static bool succeeds(struct ibv_cq *cq)
{
    struct pollfd farewell = {.fd = id->channel->fd, .events = POLLIN};
    for (bool gone = false;; gone = poll(&farewell, 1, 1) > 0) {
        struct ibv_wc wc;
        int count = ibv_poll_cq(cq, 1, &wc);
        if (count || gone)
            return count == 1 && wc.status == IBV_WC_SUCCESS;
    }
}

/* Returns whether the Send has completed successfully. */
static bool send_number(int number)
{
    MUST(!rdma_post_send(id, NULL, &number, sizeof number, NULL, IBV_SEND_INLINE));
    return succeeds(id->send_cq);
}

static bool receive_number(int number) { return succeeds(id->recv_cq) && inbox[number] == number; }
