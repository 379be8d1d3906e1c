/*
 * What one processor can send through a socket, with no protocol, no CRC and no copy of its own.
 *
 *   bare_stream receive udp|tcp ADDRESS PORT
 *   bare_stream send udp|tcp ADDRESS PORT
 *
 * The sender prints its MiB of payload a second. UDP goes in the longest runs of packets that RoCE has
 * at an MTU of 1500, and TCP in calls of 1 MiB.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "check.h"

enum { PAYLOAD = 1024, PACKET = PAYLOAD + 32, RUN = 61, MIB = 1 << 20 };

static char bytes[MIB];

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void set_option(int fd, int level, int name, int value)
{
    CHECK(!setsockopt(fd, level, name, &value, sizeof value));
}

int main(int argc, char **argv)
{
    CHECK(argc == 5);
    const int is_udp = !strcmp(argv[2], "udp");
    struct sockaddr_in to = {AF_INET, htons(atoi(argv[4])), {inet_addr(argv[3])}};
    int fd = socket(AF_INET, is_udp ? SOCK_DGRAM : SOCK_STREAM, 0);
    memset(bytes, 1, sizeof bytes);
    if (is_udp) {
        set_option(fd, SOL_SOCKET, SO_RCVBUF, 4 * MIB);
        set_option(fd, SOL_UDP, UDP_GRO, 1);
        set_option(fd, SOL_UDP, UDP_SEGMENT, PACKET);
    }
    if (!strcmp(argv[1], "receive")) {
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
        CHECK(!bind(fd, (struct sockaddr *)&to, sizeof to));
        CHECK(is_udp || (!listen(fd, 1) && (fd = accept(fd, NULL, NULL)) >= 0));
        for (ssize_t length; (length = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT));)
            CHECK(length > 0 || errno == EAGAIN);
        return 0;
    }
    CHECK(!connect(fd, (struct sockaddr *)&to, sizeof to));
    const ssize_t length = is_udp ? RUN * PACKET : MIB;
    double start = seconds(), payload = 0;
    for (; seconds() - start < 0.3; payload += is_udp ? RUN * PAYLOAD : MIB)
        CHECK(send(fd, bytes, length, 0) == length);
    printf("total %.1f\n", payload / MIB / (seconds() - start));
}
