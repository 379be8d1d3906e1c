/* For scripts/compare: requests of 64 bytes and their answers, on non-blocking TCP sockets that each
 * side serves from one epoll set. The client prints the thousands of answers a second.
 *
 * usage: event_loop server|client PORT CONNECTIONS
 */

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

enum { MOST_EVENTS = 256 };
static const double SECONDS = 0.4;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    bool is_client = strcmp(argv[1], "client") == 0;
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[2])), {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr *name = (struct sockaddr *)&address;
    int count = atoi(argv[3]), set = epoll_create1(0), listener = -1, on = 1;
    char message[64] = "";
    if (!is_client) {
        listener = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
        CHECK(bind(listener, name, sizeof address) == 0 && listen(listener, count) == 0);
    }
    for (int made = 0; made < count; made++) {
        int fd = is_client ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
        CHECK(!is_client || connect(fd, name, sizeof address) == 0);
        CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
        CHECK(fcntl(fd, F_SETFL, O_NONBLOCK) == 0);
        CHECK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}) == 0);
        CHECK(!is_client || write(fd, message, sizeof message) == sizeof message);
    }
    double began = now(), bytes = 0;
    while (!is_client || now() - began < SECONDS) {
        struct epoll_event events[MOST_EVENTS];
        int ready = epoll_wait(set, events, MOST_EVENTS, -1);
        for (int index = 0; index < ready; index++) {
            int fd = events[index].data.fd;
            ssize_t len = read(fd, message, sizeof message);
            if (len <= 0 || send(fd, message, len, MSG_NOSIGNAL) != len)
                return is_client;
            bytes += len;
        }
    }
    printf("rate %f\n", bytes / sizeof message / (now() - began) / 1e3);
    return 0;
}
