/* The side channel, and ways to stop, kill, fork and interrupt this side. */
#include "suite.h"

#include <dirent.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static int side_channel = -1;

static int tcp_socket(void)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    OK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
    OK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    return fd;
}

static bool dial(const struct sockaddr_in *address)
{
    close(side_channel);
    side_channel = tcp_socket();
    return !connect(side_channel, (const struct sockaddr *)address, sizeof *address);
}

void meet_peer(uint16_t port)
{
    struct sockaddr_in address;
    memcpy(&address, server ? &local_address : &peer_address, sizeof address);
    address.sin_port = htons(port);
    if (client) {
        UNTIL(dial(&address));
        return;
    }
    int listener = tcp_socket();
    OK(bind(listener, (struct sockaddr *)&address, sizeof address));
    OK(listen(listener, 1));
    CHECK(readable(listener, TIME_LIMIT * 1000));
    CHECK((side_channel = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0);
    close(listener);
}

void tell(const void *bytes, size_t length)
{
    EQ(send(side_channel, bytes, length, MSG_NOSIGNAL), length);
}

void hear(WHERE, void *bytes, size_t length)
{
    /* Longer than the peer's own limit, so that the side at fault is the one to speak. */
    if (!readable(side_channel, 2 * TIME_LIMIT * 1000))
        fail_at(file, line, "the peer is silent");
    if (recv(side_channel, bytes, length, MSG_WAITALL) != (ssize_t)length)
        fail_at(file, line, "the peer has gone");
}

void barrier_at(WHERE)
{
    const uint32_t token = 0xBA221E2;
    uint32_t heard;
    TELL(token);
    hear(file, line, &heard, sizeof heard);
    check_equal(file, line, "the peer's barrier token", heard, token);
}

bool peer_waits(void) { return readable(side_channel, 0); }

void wait_for_hang_up(void)
{
    poll(&(struct pollfd){.fd = side_channel, .events = POLLRDHUP}, 1, 2 * TIME_LIMIT * 1000);
}

/* The scheduler's state letter for a thread, or 0 if it has ended. */
static char thread_state(pid_t process, pid_t thread)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/task/%d/stat", process, thread);
    FILE *stat = fopen(path, "re");
    if (stat) {
        if (fscanf(stat, "%*d (%*[^)]) %c", &state) != 1)
            state = 0;
        fclose(stat);
    }
    return state;
}

static bool stopped(pid_t process)
{
    char path[32];
    bool all = true;
    snprintf(path, sizeof path, "/proc/%d/task", process);
    DIR *threads = MADE(opendir(path));
    for (struct dirent *entry; (entry = readdir(threads));)
        all &= !atoi(entry->d_name) || thread_state(process, atoi(entry->d_name)) == 'T';
    closedir(threads);
    return all;
}

static int wait_status(pid_t child)
{
    int status;
    EQ(waitpid(child, &status, 0), child);
    return status;
}

void in_child(void (*body)(void *), void *argument)
{
    pid_t child = fork();
    if (!child) {
        body(argument);
        exit(0);
    }
    OK(wait_status(child));
}

void start_slow_child(void)
{
    /* Like posix_spawn, this runs no handlers. */
    long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    CHECK(child >= 0);
    if (!child) {
        poll(NULL, 0, 50);
        syscall(SYS_exit_group, 0);
    }
}

static void hold_parent(void *unused)
{
    OK(kill(getppid(), SIGSTOP));
    UNTIL(stopped(getppid()));
    barrier();
    barrier();
    OK(kill(getppid(), SIGCONT));
}

void freeze(void) { in_child(hold_parent, NULL); }

void become_mortal(void)
{
    pid_t child = fork();
    if (!child)
        return;
    EQ(wait_status(child), SIGKILL);
    barrier();
    barrier();
    puts("passed");
    exit(0);
}

struct launch {
    void *(*body)(void *);
    void *argument;
    _Atomic pid_t thread;
};

static void *launch(void *pointer)
{
    struct launch *launch = pointer, copy = {launch->body, launch->argument, 0};
    launch->thread = gettid();
    return copy.body(copy.argument);
}

pthread_t blocked_thread(void *(*body)(void *), void *argument)
{
    struct launch shared = {body, argument, 0};
    pthread_t thread;
    OK(pthread_create(&thread, NULL, launch, &shared));
    UNTIL(shared.thread && thread_state(getpid(), shared.thread) != 'R');
    return thread;
}

struct call {
    int (*function)(void *);
    void *argument;
    int result, error;
};

static void *make_call(void *pointer)
{
    struct call *call = pointer;
    call->result = call->function(call->argument);
    call->error = errno;
    return NULL;
}

static void ignore(int signal) {}

void check_interruptible(int (*wait)(void *), void *argument)
{
    struct call call = {.function = wait, .argument = argument};
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    pthread_t thread = blocked_thread(make_call, &call);
    UNTIL((pthread_kill(thread, SIGUSR1), !pthread_tryjoin_np(thread, NULL)));
    EQ(call.result, -1);
    EQ(call.error, EINTR);
}

void check_cancellable(int (*wait)(void *), void *argument)
{
    struct call call = {.function = wait, .argument = argument};
    void *result;
    pthread_t thread = blocked_thread(make_call, &call);
    OK(pthread_cancel(thread));
    UNTIL(!pthread_tryjoin_np(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

void check_waits_for_ack(int (*destroy)(void *), void *object, void (*acknowledge)(void *),
                         void *event)
{
    struct call call = {.function = destroy, .argument = object};
    pthread_t thread = blocked_thread(make_call, &call);
    sleep_ms(QUIET_MS);
    EQ(pthread_tryjoin_np(thread, NULL), EBUSY);
    acknowledge(event);
    UNTIL(!pthread_tryjoin_np(thread, NULL));
    OK(call.result);
}
