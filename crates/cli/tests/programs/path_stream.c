/*
 * A client that writes, reads back and counts in its server's memory without pause, and checks
 * every result. It knows nothing of paths. The server only waits, so it sends nothing of its own.
 *
 * usage: path_stream server|client ADDRESS PORT
 *
 * Both print their asynchronous events. On SIGUSR1 the client finishes a whole new round, and prints
 * "gap N": the longest that a round has taken since the last report, in microseconds. On SIGTERM it
 * disconnects.
 */
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { WORDS = 2048 };

static struct memory {
    uint64_t count, data[WORDS], copy[WORDS];
} memory;

struct offer {
    uint64_t address, rkey;
};

static volatile sig_atomic_t prompted, stopped;

static void note(int signal) { *(signal == SIGUSR1 ? &prompted : &stopped) = 1; }

static long microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void *print_events(void *context)
{
    for (struct ibv_async_event event; !ibv_get_async_event(context, &event);) {
        printf("event: %s\n", ibv_event_type_str(event.event_type));
        ibv_ack_async_event(&event);
    }
    return NULL;
}

static void do_round(struct rdma_cm_id *id, struct offer offer, uint32_t lkey, uint64_t round)
{
    for (unsigned i = 0; i < WORDS; i++)
        memory.data[i] = round * WORDS + i;
    struct ibv_sge data = {(uintptr_t)memory.data, sizeof memory.data, lkey},
                   copy = {(uintptr_t)memory.copy, sizeof memory.copy, lkey},
                   count = {(uintptr_t)&memory.count, sizeof memory.count, lkey};
    uint64_t theirs = offer.address + offsetof(struct memory, data);
    struct ibv_send_wr *bad, requests[] = {
        {0, requests + 1, &data, 1, IBV_WR_RDMA_WRITE, .wr.rdma = {theirs, offer.rkey}},
        {1, requests + 2, &copy, 1, IBV_WR_RDMA_READ, .wr.rdma = {theirs, offer.rkey}},
        {2, NULL, &count, 1, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_SEND_SIGNALED,
         .wr.atomic = {offer.address, 1, 0, offer.rkey}},
    };
    struct ibv_wc wc;
    MUST(!ibv_post_send(id->qp, requests, &bad) && rdma_get_send_comp(id, &wc) == 1);
    if (wc.status != IBV_WC_SUCCESS) {
        printf("failed: %s\n", ibv_wc_status_str(wc.status));
        exit(1);
    }
    MUST(wc.wr_id == 2 && memory.count == round);
    MUST(!memcmp(memory.data, memory.copy, sizeof memory.data));
}

static void stream(struct rdma_cm_id *id, uint32_t lkey)
{
    struct offer offer;
    MUST(!rdma_connect(id, NULL));
    memcpy(&offer, id->event->param.conn.private_data, sizeof offer);
    puts("connected");
    long last = microseconds(), gap = 0;
    for (uint64_t round = 0; !stopped; round++) {
        int reports = prompted;
        do_round(id, offer, lkey, round);
        long now = microseconds();
        gap = now - last > gap ? now - last : gap;
        last = now;
        if (reports) {
            prompted = 0;
            printf("gap %ld\n", gap);
            gap = 0;
        }
    }
}

static void serve(struct rdma_cm_id *id, uint32_t rkey)
{
    struct offer offer = {(uintptr_t)&memory, rkey};
    struct rdma_conn_param param = {&offer, sizeof offer, .responder_resources = 4};
    struct rdma_cm_event *event;
    MUST(!rdma_accept(id, &param) && !rdma_get_cm_event(id->channel, &event));
    MUST(event->event == RDMA_CM_EVENT_DISCONNECTED && !rdma_ack_cm_event(event));
}

int main(int argc, char **argv)
{
    MUST(argc == 4);
    int is_server = !strcmp(argv[1], "server");
    struct rdma_addrinfo *info, hints = {is_server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
    struct ibv_qp_init_attr attr = {.cap = {8, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct rdma_cm_id *id;
    pthread_t thread;
    setlinebuf(stdout);
    signal(SIGUSR1, note);
    signal(SIGTERM, note);
    MUST(!rdma_getaddrinfo(argv[2], argv[3], &hints, &info));
    MUST(!rdma_create_ep(&id, info, NULL, &attr));
    if (is_server)
        MUST(!rdma_listen(id, 1) && !rdma_get_request(id, &id));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC;
    struct ibv_mr *mr = ibv_reg_mr(id->pd, &memory, sizeof memory, access);
    MUST(mr && !pthread_create(&thread, NULL, print_events, id->verbs));
    if (is_server)
        serve(id, mr->rkey);
    else
        stream(id, mr->lkey);
    MUST(!rdma_disconnect(id));
    puts("disconnected");
}
