/* Datagrams between two sides. */

#include "cases.h"

static uint8_t data[MIB + 1];

CASE(ping)
{
    CHECK(send_to(sock, there(0), "", 0, 0) == 0);
    struct arrival pong = receive(sock, data, sizeof data);
    CHECK(pong.len == 0 && pong.from.v4.sin_port == 0);
}

CASE(sizes)
{
    static const ssize_t sizes[] = {0, 1, 4095, 4096, 4097, 8192, 100001, MIB};
    if (setsockopt(sock, SOL_SOCKET, SO_SNDBUFFORCE, &(int){2 * MIB}, sizeof(int)))
        set_int(sock, SOL_SOCKET, SO_SNDBUF, 2 * MIB);
    FAILS(send_to(sock, peer, data, MIB + 1, 0), EMSGSIZE);
    for (unsigned i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        if (client) {
            fill(data, sizes[i], i);
            CHECK(send_to(sock, peer, data, sizes[i], 0) == sizes[i]);
            memset(data, 0, sizes[i]);
        }
        struct arrival got = receive(sock, data, sizeof data);
        CHECK(got.len == sizes[i] && holds(data, got.len, i));
        CHECK(!memcmp(&got.from, &peer, sizeof peer));
        if (!client)
            CHECK(send_to(sock, got.from, data, got.len, 0) == got.len);
    }
}

/* Now and then one has several fragments. */
static ssize_t numbered_len(long number)
{
    return sizeof number + (number % 97 ? number % 100 : 9000);
}

/* The server's receipts give a fault something to strike, however few ACKs it happens to send. */
CASE(numbered)
{
    long per_receipt = count / 40 + 1;
    for (long number = 0; number < count; number++) {
        ssize_t len = numbered_len(number);
        if (client) {
            memcpy(data, &number, sizeof number);
            fill(data + sizeof number, len - sizeof number, number);
            CHECK(send_to(sock, peer, data, len, 0) == len);
        } else {
            CHECK(recv(sock, data, sizeof data, 0) == len && !memcmp(data, &number, sizeof number));
            CHECK(holds(data + sizeof number, len - sizeof number, number));
            if (number % per_receipt == 0)
                CHECK(send_to(sock, peer, &number, sizeof number, 0) == sizeof number);
        }
    }
    for (long number = 0, receipt; client && number < count; number += per_receipt)
        CHECK(recv(sock, &receipt, sizeof receipt, 0) == sizeof receipt && receipt == number);
    CHECK(send_to(sock, peer, "end", 3, 0) == 3);
    expect_text(sock, "end");
    printf("resets %lu\n", counter("conn_reset"));
}

static void fill_slow_port(union address slow)
{
    uint64_t sent = 0;
    set_int(sock, SOL_RDS, RDS_CONG_MONITOR, 1);
    for (;;) {
        fill(data, 4000, sent);
        if (send_to(sock, slow, data, 4000, MSG_DONTWAIT) == 4000)
            CHECK(++sent < 100000);
        else if (errno == ENOBUFS)
            break;
        else
            CHECK(errno == EAGAIN && is_ready(sock, POLLOUT, -1));
    }
    CHECK(send_to(sock, peer, "other port", 10, 0) == 10);
    expect_text(sock, "still open");
    FAILS(send_to(sock, slow, data, 1, MSG_DONTWAIT), ENOBUFS);
    swap_number(sent);
    CHECK(is_ready(sock, POLLIN, -1));
    CHECK(receive(sock, data, 1).uncongested == RDS_CONG_MONITOR_MASK(ntohs(slow.v4.sin_port)));
    meet();
    /* Far more than it holds, so that the sends block. */
    for (int i = 0; i < 200; i++) {
        fill(data, 4000, i);
        CHECK(send_to(sock, slow, data, 4000, 0) == 4000);
    }
}

CASE(slow_receiver)
{
    int slow = open_at(port + 1);
    set_int(slow, SOL_SOCKET, SO_RCVBUF, 16384);
    uint16_t their_port = swap_number(port + 1);
    if (client) {
        fill_slow_port(there(their_port));
    } else {
        expect_text(sock, "other port");
        CHECK(send_to(sock, peer, "still open", 10, 0) == 10);
        for (uint64_t i = 0, sent = swap_number(0); i < sent; i++)
            CHECK(recv(slow, data, sizeof data, 0) == 4000 && holds(data, 4000, i));
        meet();
        for (int i = 0; i < 200; i++) {
            usleep(i % 20 ? 0 : 2000);
            CHECK(recv(slow, data, sizeof data, 0) == 4000 && holds(data, 4000, i));
        }
    }
    meet();
    close(slow);
}

/* A descriptor is readable exactly while a message waits, however the two sides race. */
CASE(polled)
{
    for (long i = 0; i < count; i++) {
        long got;
        if (client)
            CHECK(send_to(sock, peer, &i, sizeof i, 0) == sizeof i);
        CHECK(is_ready(sock, POLLIN, 60000));
        CHECK(recv(sock, &got, sizeof got, 0) == sizeof got && got == i);
        if (!client)
            CHECK(send_to(sock, peer, &i, sizeof i, 0) == sizeof i);
    }
    FAILS(recv(sock, data, 1, MSG_DONTWAIT), EAGAIN);
    CHECK(!is_ready(sock, POLLIN, 0));
}

/* The test breaks something while this waits, and then has send_and_go run. */
CASE(wait_for_a_message)
{
    puts("waiting");
    CHECK(is_ready(sock, POLLIN, -1));
    expect_text(sock, "wake up");
}

/* It ends before there is a connection. */
CASE(send_and_go) { CHECK(send_to(sock, there(4010), "wake up", 7, 0) == 7); }
