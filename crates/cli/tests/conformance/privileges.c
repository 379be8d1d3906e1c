/* Daemons that change their user or their root once they have begun to use the device. */
#include "suite.h"

#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define DAEMON 4321
#define SIZE (256 * KIB)

static void change_user(void)
{
    OK(setgroups(0, NULL));
    OK(setgid(DAEMON));
    OK(setuid(DAEMON));
}

static void change_effective_user(void) { OK(seteuid(DAEMON)); }

/* The new root is empty. */
static void change_root(void)
{
    char folder[] = "/tmp/softverbs-root-XXXXXX";
    OK(chdir(MADE(mkdtemp(folder))));
    OK(rmdir(folder));
    OK(chroot("."));
}

static void change_both(void)
{
    change_root();
    change_user();
}

static void pivot(void)
{
    OK(mount("none", "/tmp", "tmpfs", 0, NULL));
    OK(chdir("/tmp"));
    OK(syscall(SYS_pivot_root, ".", "."));
    OK(umount2(".", MNT_DETACH));
}

static void check_one_sided(struct end *e, size_t length)
{
    static unsigned seed;
    if (client) {
        fill(e->buf, length, ++seed);
        perform(e, IBV_WR_RDMA_WRITE, .length = length);
        perform(e, IBV_WR_RDMA_READ, .at = SIZE / 2, .length = length);
        FILLED(e->buf + SIZE / 2, length, seed);
    }
    barrier();
}

static void check_all_works(struct end *e)
{
    works(e);
    check_one_sided(e, 64);
    check_one_sided(e, SIZE / 2);
}

static struct end *connect_to(struct rdma_cm_id *listener)
{
    return cm_join(listener, SHAPE(.size = SIZE), PARAM());
}

static void connect_afresh(void *unused) { check_all_works(connect_to(cm_prepare(RDMA_PS_TCP))); }

static void check_after_listening(void (*change)(void), bool here)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    if (here)
        change();
    barrier();
    check_all_works(connect_to(id));
}

static void check_after_connecting(void (*change)(void), bool here)
{
    struct rdma_cm_id *id = cm_prepare(RDMA_PS_TCP);
    struct end *old = connect_to(id);
    check_all_works(old);
    if (here)
        change();
    barrier();
    check_all_works(old);

    doing("a new connection");
    uint16_t port = rdma_get_src_port(id);
    if (server)
        TELL(port);
    else
        cm_resolve(id = cm_id(RDMA_PS_TCP));
    check_all_works(connect_to(id));

    doing("a child");
    in_child(connect_afresh, NULL);
    check_all_works(old);

    doing("opening afresh");
    if (server)
        OK(rdma_destroy_id(id));
    release_all();
    connect_afresh(NULL);
}

CASE(a_listener_changes_user, ROOT) { check_after_listening(change_user, server); }
CASE(a_listener_changes_user_and_root, ROOT) { check_after_listening(change_both, server); }
CASE(a_resolved_client_changes_user, ROOT) { check_after_listening(change_user, client); }
CASE(the_server_changes_user, ROOT) { check_after_connecting(change_user, server); }
CASE(the_client_changes_user, ROOT) { check_after_connecting(change_user, client); }
CASE(both_change_effective_user, ROOT) { check_after_connecting(change_effective_user, true); }
CASE(the_server_changes_root, ROOT) { check_after_connecting(change_root, server); }
CASE(both_change_user_and_root, ROOT) { check_after_connecting(change_both, true); }

/* The server is the first to need the port. */
static void check_before_listening(void (*on_server)(void), void (*on_client)(void))
{
    if (server)
        on_server();
    barrier();
    struct rdma_cm_id *id = server ? cm_prepare(RDMA_PS_TCP) : NULL;
    if (client) {
        UNTIL(peer_waits());
        on_client();
        id = cm_prepare(RDMA_PS_TCP);
    }
    check_all_works(connect_to(id));
}

static void stay_root(void) {}

static void open_and_change_user(void)
{
    device();
    change_user();
}

static void make_an_id_and_change_user(void)
{
    cm_id(RDMA_PS_TCP);
    change_user();
}

/* Whether a socket has the name of a keeper of `user`. */
static bool has_keeper(uid_t user)
{
    FILE *sockets = MADE(fopen("/proc/net/unix", "re"));
    char ending[16];
    bool found = false;
    snprintf(ending, sizeof ending, "/%u\n", user);
    for (char line[512]; fgets(line, sizeof line, sockets);)
        found |= strstr(line, "/keeper/") && strstr(line, ending);
    fclose(sockets);
    return found;
}

static void change_user_and_release(void)
{
    open_and_change_user();
    /* The device's thread has to notice the change. If it has a keeper, that then takes our name too. */
    if (!has(SHM) && has_keeper(0))
        UNTIL(has_keeper(DAEMON));
    sleep_ms(QUIET_MS);
    release_all();
    sleep_ms(QUIET_MS);
}

static void probe_and_change_user(void)
{
    OK(ibv_close_device(open_device()));
    OK(setuid(DAEMON + 1));
}

CASE(the_server_opens_and_changes_user, ROOT)
{
    check_before_listening(open_and_change_user, stay_root);
}

CASE(the_server_changes_user_and_opens_afresh, ROOT)
{
    check_before_listening(change_user_and_release, stay_root);
}

CASE(each_side_becomes_a_user_of_its_own, ROOT)
{
    check_before_listening(make_an_id_and_change_user, probe_and_change_user);
}

CASE(the_client_becomes_the_user_who_has_the_port, ROOT)
{
    check_before_listening(change_user, open_and_change_user);
}

CASE(both_pivot_their_root, ROOT)
{
    OK(unshare(CLONE_NEWNS));
    OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    check_after_connecting(pivot, true);
}

CASE(a_subreaper_in_an_empty_root_has_no_child, ROOT)
{
    OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
    device();
    change_root();
    works(cm_pair(PARAM()));
    FAILS_WITH(waitpid(-1, NULL, WNOHANG), ECHILD);
}

/* How many processes' memory from ibv_alloc_buf this one has mapped: none, one, or more. */
static unsigned count_arenas(void)
{
    FILE *maps = MADE(fopen("/proc/self/maps", "re"));
    unsigned long first = 0, inode;
    unsigned count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        if (strstr(line, "softverbs-memory") && sscanf(line, "%*s %*s %*s %*s %lu", &inode) == 1) {
            first = first ?: inode;
            count = inode != first ? 2 : count ?: 1;
        }
    fclose(maps);
    return count;
}

/* Whoever runs this checks that none of the large requests has gone directly. */
static void check_trust_ends(bool here)
{
    struct end *e = pair(.size = SIZE);
    if (client)
        UNTIL((perform(e, IBV_WR_RDMA_WRITE, .length = 1), count_arenas() == 2));
    barrier();
    if (here)
        change_user();
    UNTIL(count_arenas() == 1);
    barrier();
    REPEAT(i, 10)
        check_one_sided(e, SIZE / 2);
}

CASE(trust_ends_when_the_target_changes_user, ROOT | ALLOCATED) { check_trust_ends(server); }
CASE(trust_ends_when_the_initiator_changes_user, ROOT | ALLOCATED) { check_trust_ends(client); }

/* For tests of what other programs can do with a daemon. */
CASE(a_daemon_listens_for_ever, ROOT | PROMPTED)
{
    struct rdma_cm_id *id = cm_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(id, LOCAL));
    OK(rdma_listen(id, 1));
    barrier();
    change_both();
    puts("listening");
    pause();
}
