/* The processes that softverbs starts must not get in the way of the program, or of its user. */
#include "suite.h"

#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* In a pid namespace of its own, the process adopts orphans anyway. */
static void adopt_orphans(void) { OK(getpid() == 1 ? 0 : prctl(PR_SET_CHILD_SUBREAPER, 1)); }

static bool has_no_child(void) { return waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD; }

static void listen_at(const struct sockaddr *address)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(id, (struct sockaddr *)address));
    OK(rdma_listen(id, 1));
}

CASE(a_reaper_that_starts_the_keeper_has_no_child, IB_CM | EXACT)
{
    adopt_orphans();
    REPEAT(round, 3) {
        struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
        works(cm_join(id, SHAPE(), PARAM()));
        CHECK(has_no_child());
        barrier();
        if (server)
            OK(rdma_destroy_id(id));
        release_all();
    }
}

/* Forks a worker that has run `begin`. It ends when the result is closed. */
static int start_worker(void (*begin)(void))
{
    int link[2];
    char byte;
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, link));
    if (!fork()) {
        close(link[0]);
        begin();
        EQ(write(link[1], "", 1), 1);
        _exit(read(link[1], &byte, 1));
    }
    close(link[1]);
    EQ(read(link[0], &byte, 1), 1);
    return link[0];
}

static void listen_here(void) { listen_at(LOCAL); }

CASE(a_keeper_that_a_worker_started_leaves_with_it, IB_CM | EXACT)
{
    adopt_orphans();
    int worker = server ? start_worker(listen_here) : -1;
    struct rdma_cm_id *listener = cm_prepare(RDMA_PS_TCP);
    struct end *e = cm_join(listener, SHAPE(), PARAM());
    close(worker);
    UNTIL(has_no_child());
    barrier();
    works(e);

    /* The successor knows the listener. */
    uint16_t port = rdma_get_src_port(listener);
    if (server)
        TELL(port);
    else
        cm_resolve(listener = cm_id(RDMA_PS_TCP));
    works(cm_join(listener, SHAPE(), PARAM()));
}

static void check_fault_is_in_force(void *unused) { NULL_WITH(ibv_alloc_pd(device()), ENOMEM); }

CASE(a_reaper_that_runs_a_command_has_no_child, SOLO)
{
    if (client)
        return;
    adopt_orphans();
    device();
    OK(system("softverbs fault add fail=alloc_pd >/dev/null"));
    UNTIL(has_no_child());
    in_child(check_fault_is_in_force, NULL);
}

static int rds_socket;

static void bind_rds_socket(void)
{
    rds_socket = socket(AF_RDS, SOCK_SEQPACKET, 0);
    OK(bind(rds_socket, LOCAL, sizeof(struct sockaddr_in)));
}

CASE(a_reaper_with_an_rds_socket_has_no_child, IB_CM | EXACT)
{
    if (client)
        return;
    adopt_orphans();
    bind_rds_socket();
    CHECK(has_no_child());
}

CASE(an_rds_keeper_that_a_worker_started_leaves_with_it, IB_CM | EXACT)
{
    if (client)
        return;
    adopt_orphans();
    int worker = start_worker(bind_rds_socket);
    bind_rds_socket();
    struct sockaddr_in own;
    char byte;
    OK(getsockname(rds_socket, (struct sockaddr *)&own, &(socklen_t){sizeof own}));
    EQ(sendto(rds_socket, "x", 1, 0, (struct sockaddr *)&own, sizeof own), 1);
    close(worker);
    UNTIL(has_no_child());
    EQ(recv(rds_socket, &byte, 1, 0), 1);
}

/* The rest is for tests with many addresses or namespaces. */
CASE(a_wildcard_listens_for_ever, PROMPTED)
{
    listen_at((struct sockaddr *)&(struct sockaddr_in){AF_INET});
    puts("listening");
    pause();
}

/* The kernel refuses if the user has more in flight than the sender may have open. */
CASE(few_descriptors_are_in_flight, PROMPTED)
{
    int ends[2];
    struct {
        struct cmsghdr header;
        int fd;
    } rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}, STDOUT_FILENO};
    struct msghdr message = {.msg_control = &rights, .msg_controllen = sizeof rights};
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){160, 160}));
    OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    OK(sendmsg(ends[0], &message, 0));
}
