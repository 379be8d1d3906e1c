/* TCP clients that exit with their socket open, and a server that says how each stream ends.
 *
 * usage: sdp-exit serve|handler|stdio|signal|at_once PORT
 *        sdp-exit setting_up PORT
 */

#include <arpa/inet.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static int fd;
static char block[1000];

static void say_goodbye(void) { CHECK(write(fd, "goodbye", 7) == 7); }

static void quit(int number) { exit(number != SIGALRM); }

static void quit_at_once(int number) { _exit(number != SIGALRM); }

static void serve(void) {
    for (int client = 0; client < 4; client++) {
        int stream = accept(fd, NULL, NULL);
        ssize_t len, total = 0;
        while ((len = read(stream, block, sizeof block)) > 0)
            total += len;
        printf("%s, then %s\n", total == 7 ? "7 bytes" : "others", len ? "a reset" : "the end");
    }
}

/* Children open and close sockets, and each exits from a handler a little later than the last. */
static void exit_while_setting_up(struct sockaddr *address, socklen_t len) {
    for (int micros = 200; micros < 20000; micros += micros / 4) {
        if (fork() == 0) {
            signal(SIGALRM, quit);
            ualarm(micros, 0);
            for (;;) {
                int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
                CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
                CHECK(bind(listener, address, len) == 0 && listen(listener, 1) == 0);
                fd = socket(AF_INET, SOCK_STREAM, 0);
                CHECK(connect(fd, address, len) == 0 && close(fd) == 0 && close(listener) == 0);
            }
        }
        int status;
        CHECK(wait(&status) > 0 && status == 0);
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (strcmp(argv[1], "setting_up") == 0) {
        exit_while_setting_up((struct sockaddr *)&address, sizeof address);
        return 0;
    }
    /* It comes before any socket, so it runs after the handlers that a socket brings. */
    if (strcmp(argv[1], "handler") == 0)
        atexit(say_goodbye);
    fd = socket(AF_INET, SOCK_STREAM, 0);
    if (strcmp(argv[1], "serve") == 0) {
        CHECK(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 3) == 0);
        serve();
        return 0;
    }
    CHECK(connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
    if (strcmp(argv[1], "stdio") == 0)
        fputs("goodbye", fdopen(fd, "w"));
    if (strcmp(argv[1], "signal") == 0 || strcmp(argv[1], "at_once") == 0) {
        /* So that the counters show traffic, however little fits before the alarm. */
        for (int round = 0; round < 3; round++)
            CHECK(write(fd, block, sizeof block) > 0);
        signal(SIGALRM, strcmp(argv[1], "signal") == 0 ? quit : quit_at_once);
        ualarm(5000, 0);
        for (;;)
            CHECK(write(fd, block, sizeof block) > 0);
    }
    return 0;
}
