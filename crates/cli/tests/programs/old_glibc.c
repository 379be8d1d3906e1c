/* A program for an old glibc. It has no threads, so libpthread first arrives with softverbs. It looks
 * for newer functions by name, and each that it finds must work. */
#include "check.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIND(name, result, ...) result (*name)(__VA_ARGS__) = dlsym(RTLD_DEFAULT, #name)

static const char device[] = "/sys/class/infiniband/sv0";

static void mask_signals(void)
{
    FIND(pthread_sigmask, int, int, const sigset_t *, sigset_t *);
    sigset_t set, seen;
    CHECK(!sigemptyset(&set) && !sigaddset(&set, SIGUSR1));
    CHECK(!pthread_sigmask(SIG_BLOCK, &set, NULL) && pthread_sigmask(-1, &set, NULL) == EINVAL);
    CHECK(!sigprocmask(SIG_UNBLOCK, &set, &seen) && sigismember(&seen, SIGUSR1));
}

static void look_at_files(void)
{
    FIND(stat, int, const char *, struct stat *);
    FIND(lstat, int, const char *, struct stat *);
    FIND(fstatat64, int, int, const char *, struct stat *, int);
    struct stat status;
    CHECK(!stat(device, &status) && S_ISDIR(status.st_mode));
    CHECK(!lstat(device, &status) && S_ISLNK(status.st_mode));
    CHECK(!fstatat64(AT_FDCWD, device, &status, 0) && S_ISDIR(status.st_mode));
    CHECK(stat("/no such file", &status) == -1 && errno == ENOENT);
}

static void close_descriptors(void)
{
    FIND(close_range, int, unsigned, unsigned, int);
    FIND(closefrom, void, int);
    CHECK(dup2(1, 900) == 900 && dup2(1, 901) == 901);
    CHECK(close_range(900, 900, 0) ? errno == ENOSYS : fcntl(900, F_GETFD) == -1);
    closefrom(901);
    CHECK(fcntl(901, F_GETFD) == -1);
}

static void start_programs(void)
{
    FIND(posix_spawn_file_actions_addchdir_np, int, posix_spawn_file_actions_t *, const char *);
    FIND(execveat, int, int, const char *, char *const *, char *const *, int);
    posix_spawn_file_actions_t actions;
    int status;
    CHECK(!posix_spawn_file_actions_init(&actions));
    CHECK(!posix_spawn_file_actions_addchdir_np || !posix_spawn_file_actions_addchdir_np(&actions, "/"));
    if (!fork())
        _exit(execveat(AT_FDCWD, "/bin/sh", (char *[]){"sh", "-c", "exit 7", NULL}, environ, 0));
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == 7);
}

static void open_the_device(void)
{
    FIND(ibv_get_device_list, void **, int *);
    FIND(ibv_open_device, void *, void *);
    FIND(ibv_close_device, int, void *);
    void *context = ibv_open_device(*ibv_get_device_list(NULL));
    CHECK(context && !ibv_close_device(context));
}

int main(void)
{
    mask_signals();
    look_at_files();
    close_descriptors();
    start_programs();
    open_the_device();
    return 0;
}
