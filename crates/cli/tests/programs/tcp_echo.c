/* A TCP echo server and client that know nothing of RDMA: tcp-echo server|client ADDRESS PORT */
#include <arpa/inet.h>
#include <err.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/select.h>
#include <unistd.h>

#define TOTAL (1 << 20)

static long must(long result, const char *what)
{
    if (result < 0)
        err(1, "%s", what);
    return result;
}

static size_t serve(int listener, struct sockaddr_in *address)
{
    char buffer[5000];
    size_t total = 0;
    must(bind(listener, (struct sockaddr *)address, sizeof *address), "bind");
    must(listen(listener, 1), "listen");
    int fd = must(accept(listener, NULL, NULL), "accept");
    for (;;) {
        fd_set reading;
        FD_ZERO(&reading);
        FD_SET(fd, &reading);
        must(select(fd + 1, &reading, NULL, NULL, NULL), "select");
        long length = must(read(fd, buffer, sizeof buffer), "read");
        if (!length)
            return total; /* Exiting without close must lose nothing. */
        total += must(write(fd, buffer, length), "write");
    }
}

static size_t call(int fd, struct sockaddr_in *address)
{
    static unsigned char out[TOTAL], in[TOTAL + 1];
    size_t sent = 0, received = 0;
    for (size_t i = 0; i < TOTAL; i++)
        out[i] = i % 251;
    must(connect(fd, (struct sockaddr *)address, sizeof *address), "connect");
    for (long length = 1; length;) {
        struct pollfd ready = {fd, POLLIN | (sent < TOTAL ? POLLOUT : 0), 0};
        must(poll(&ready, 1, -1), "poll");
        if (ready.revents & POLLOUT) {
            sent += must(send(fd, out + sent, TOTAL - sent, MSG_DONTWAIT), "send");
            if (sent == TOTAL)
                must(shutdown(fd, SHUT_WR), "shutdown");
        }
        if (ready.revents & POLLIN)
            received += length = must(read(fd, in + received, sizeof in - received), "read");
    }
    if (memcmp(in, out, TOTAL))
        errx(1, "the echo differs");
    must(close(fd), "close");
    return received;
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    if (argc != 4 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1)
        errx(2, "usage: tcp-echo server|client ADDRESS PORT");
    address.sin_port = htons(atoi(argv[3]));
    int fd = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
    printf("%zu bytes echoed\n", (strcmp(argv[1], "server") ? call : serve)(fd, &address));
}
