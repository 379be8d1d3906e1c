/*
 * Many processes write to one, which sleeps.
 *
 *   incast receive ADDRESS PORT
 *   incast send ADDRESS PORT SENDERS QPS MILLISECONDS
 *
 * Each QP of each sender keeps Writes of 64 KiB under way for that long. The senders then print their
 * total in MiB a second. With BUFFER set, UDP sockets get buffers as if that were the system's limit.
 */
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

/* WRITES is shared among a sender's QPs. */
enum { LENGTH = 64 << 10, WRITES = 32 };

struct target {
    uint64_t address;
    uint32_t rkey;
};

static char bytes[LENGTH];

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void limit_buffers(void)
{
    const int size = atoi(getenv("BUFFER") ?: "0");
    for (int fd = 3, protocol; size && fd < 256; fd++) {
        if (!getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}) &&
            protocol == IPPROTO_UDP) {
            CHECK(!setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size));
            CHECK(!setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size));
        }
    }
}

static void make_qp(struct rdma_cm_id *id, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr init = {.send_cq = cq,
                                    .recv_cq = cq,
                                    .cap = {WRITES, 1, 1, 1},
                                    .qp_type = IBV_QPT_RC,
                                    .sq_sig_all = 1};
    CHECK(!rdma_create_qp(id, NULL, &init));
}

static void receive(struct rdma_addrinfo *address)
{
    struct rdma_cm_id *listener, *id;
    struct ibv_cq *cq = NULL;
    struct ibv_mr *mr = NULL;
    CHECK(!rdma_create_ep(&listener, address, NULL, NULL) && !rdma_listen(listener, 1024));
    limit_buffers();
    for (;;) {
        CHECK(!rdma_get_request(listener, &id));
        CHECK(cq = cq ?: ibv_create_cq(id->verbs, 1, NULL, NULL, 0));
        make_qp(id, cq);
        CHECK(mr = mr ?: rdma_reg_write(id, bytes, LENGTH));
        struct target target = {(uintptr_t)bytes, mr->rkey};
        struct rdma_conn_param param = {.private_data = &target, .private_data_len = sizeof target};
        CHECK(!rdma_accept(id, &param));
    }
}

/* Returns how many Writes have completed. */
static long stream(struct rdma_addrinfo *address, int qps, double time, pthread_barrier_t *start)
{
    struct rdma_cm_id *ids[qps];
    struct ibv_cq *cq = NULL;
    struct target target;
    for (int i = 0; i < qps; i++) {
        CHECK(!rdma_create_ep(&ids[i], address, NULL, NULL));
        struct ibv_context *context = ids[i]->verbs;
        CHECK(cq = cq ?: ibv_create_cq(context, qps + WRITES, NULL, ibv_create_comp_channel(context), 0));
        make_qp(ids[i], cq);
        CHECK(!rdma_connect(ids[i], &(struct rdma_conn_param){.retry_count = 7}));
        memcpy(&target, ids[i]->event->param.conn.private_data, sizeof target);
    }
    struct ibv_mr *mr = rdma_reg_msgs(ids[0], bytes, LENGTH);
    limit_buffers();
    pthread_barrier_wait(start);
    const double end = seconds() + time;
    const long depth = qps > WRITES ? qps : WRITES;
    long posted = 0, completed = 0;
    for (int is_armed = 0; posted < depth || completed < posted;) {
        struct rdma_cm_id *id = posted < depth ? ids[posted % qps] : NULL;
        struct ibv_wc wc;
        if (!id && ibv_poll_cq(cq, 1, &wc)) {
            CHECK(wc.status == IBV_WC_SUCCESS);
            completed++;
            id = seconds() < end ? (struct rdma_cm_id *)wc.wr_id : NULL;
        } else if (!id && (is_armed = !is_armed)) {
            CHECK(!ibv_req_notify_cq(cq, 0));
        } else if (!id) {
            CHECK(!ibv_get_cq_event(cq->channel, &cq, &(void *){NULL}));
            ibv_ack_cq_events(cq, 1);
        }
        if (id) {
            CHECK(!rdma_post_write(id, id, bytes, LENGTH, mr, 0, target.address, target.rkey));
            posted++;
        }
    }
    return completed;
}

int main(int argc, char **argv)
{
    CHECK(argc == 4 || argc == 7);
    struct rdma_addrinfo *address, hints = {.ai_flags = argc == 4 ? RAI_PASSIVE : 0,
                                            .ai_port_space = RDMA_PS_TCP};
    CHECK(!rdma_getaddrinfo(argv[2], argv[3], &hints, &address));
    if (argc == 4)
        receive(address);
    struct {
        pthread_barrier_t start, finish;
        _Atomic long writes;
        /* When the last sender had its last completion. */
        _Atomic double end;
    } *team = mmap(NULL, sizeof *team, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const int senders = atoi(argv[4]);
    pthread_barrierattr_t shared;
    CHECK(team != MAP_FAILED && !pthread_barrierattr_init(&shared));
    CHECK(!pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    CHECK(!pthread_barrier_init(&team->start, &shared, senders + 1));
    CHECK(!pthread_barrier_init(&team->finish, &shared, senders));
    for (int i = 0; i < senders; i++) {
        if (!fork()) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            team->writes += stream(address, atoi(argv[5]), atoi(argv[6]) / 1e3, &team->start);
            team->end = seconds();
            /* Exiting would take the processor from those that still send. */
            pthread_barrier_wait(&team->finish);
            exit(0);
        }
    }
    pthread_barrier_wait(&team->start);
    const double start = seconds();
    for (int status; wait(&status) > 0;)
        CHECK(status == 0);
    printf("total %.1f\n", team->writes * (LENGTH / 1048576.0) / (team->end - start));
}
