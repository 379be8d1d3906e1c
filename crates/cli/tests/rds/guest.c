/* What RDS takes of the process that uses it. LOCAL is an IPv4 address. */

#include <dirent.h>
#include <malloc.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "cases.h"

static uint8_t data[8192];
static int descriptors_at_start;

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    int entries = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        entries += entry->d_name[0] != '.';
    closedir(folder);
    return entries;
}

__attribute__((constructor)) static void count_descriptors(void)
{
    descriptors_at_start = count_entries("/proc/self/fd");
}

static void expect_nothing_held(void)
{
    CHECK(count_entries("/proc/self/fd") == descriptors_at_start);
    CHECK(count_entries("/proc/self/task") == 1);
}

/* The child uses one of the two sockets, and only closes the other. */
static void close_in_a_child(int used, int unused)
{
    int status;
    if (!fork()) {
        CHECK(send_to(used, here(port), "child", 5, 0) == 5);
        close(used);
        close(unused);
        expect_nothing_held();
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    expect_text(sock, "child");
}

CASE(closing_releases_everything)
{
    for (int round = 0; round < 3; round++) {
        int other = open_at(0);
        close_in_a_child(other, sock);
        struct rds_get_mr_args region = {{ADDRESS(data), sizeof data}};
        CHECK(!setsockopt(sock, SOL_RDS, RDS_GET_MR, &region, sizeof region));
        /* The last send sleeps for the congested port until its time is up. */
        set_int(sock, SOL_SOCKET, SO_RCVBUF, 4000);
        CHECK(!setsockopt(other, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0, 20000},
                          sizeof(struct timeval)));
        CHECK(send_to(other, here(port), data, sizeof data, 0) == sizeof data);
        FAILS(send_to(other, here(port), data, 1, 0), ETIMEDOUT);
        close(other);
        close(sock);
        expect_nothing_held();
        sock = open_at(port);
    }
}

/* Each of them sends to the next. */
static void use_sockets(int total)
{
    int sockets[total];
    for (int i = 0; i < total; i++)
        sockets[i] = open_at(port + 1000 + i);
    for (int i = 0; i < total; i++) {
        CHECK(send_to(sockets[i], here(port + 1000 + (i + 1) % total), "next", 4, 0) == 4);
        expect_text(sockets[(i + 1) % total], "next");
    }
    for (int i = 0; i < total; i++)
        close(sockets[i]);
}

CASE(many_sockets) { use_sockets(80); }

CASE(small_file_limit)
{
    struct rlimit old;
    CHECK(!getrlimit(RLIMIT_FSIZE, &old) &&
          !setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, old.rlim_max}));
    FAILS(socket(AF_RDS, SOCK_SEQPACKET, 0), EFBIG);
    CHECK(!setrlimit(RLIMIT_FSIZE, &old));
}

/* The limit on locked memory is too low for the heap to grow, so that comes first. */
CASE(locked_memory)
{
    CHECK(mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, 64 * MIB));
    void *volatile reserve = malloc(4 * MIB);
    free(reserve);
    CHECK(!mlockall(MCL_FUTURE));
    use_sockets(4);
    CHECK(!munlockall());
}

/* It needs root. The child reaches its parent's other socket, which only their keeper knows. */
CASE(child_changes_user)
{
    int other = open_at(0), status;
    if (!fork()) {
        CHECK(!setuid(65533) && send_to(other, here(port), "child", 5, 0) == 5);
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0 && is_ready(sock, POLLIN, 60000));
    expect_text(sock, "child");
    close(other);
}

/* Another program could not use the descriptor, and must not think that it has. */
CASE(never_passed_on)
{
    int pair[2];
    struct {
        struct cmsghdr header;
        int fd;
    } rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}, sock};
    struct msghdr message = {NULL, 0, &(struct iovec){"x", 1}, 1, &rights, sizeof rights};
    CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    FAILS(sendmsg(pair[0], &message, 0), EOPNOTSUPP);
    posix_spawn_file_actions_t actions;
    CHECK(!posix_spawn_file_actions_init(&actions));
    CHECK(posix_spawn_file_actions_adddup2(&actions, sock, 0) == EOPNOTSUPP);
    char command[64];
    snprintf(command, sizeof command, "test ! -e /proc/self/fd/%d", sock);
    int status;
    if (!fork())
        exit(execl("/bin/sh", "sh", "-c", command, NULL));
    CHECK(wait(&status) > 0 && status == 0 && system(command) == 0);
    CHECK(send_to(sock, here(port), "still ours", 10, 0) == 10);
    expect_text(sock, "still ours");
}
