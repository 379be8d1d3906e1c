/*
 * What two processors can move through a socket, with no protocol but with the work that RoCE and iWARP
 * cannot avoid: at each end a checksum, and a copy from or to a buffer of 1 MiB.
 *
 *   bare_stream receive|send udp|tcp copied|lent ADDRESS PORT
 *
 * The sender prints its MiB of payload a second. UDP goes in the longest runs of packets that RoCE has
 * at an MTU of 1500, and TCP in calls of 256 KiB. The kernel either copies those, or is lent their pages
 * by splice. The receiver says now and then how much it has read, which frees the pages.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "check.h"

enum { KIB = 1 << 10, MIB = 1 << 20, HEADERS = 28, TRAILER = 4 };

/* A frame is a packet or an FPDU. One call sends `frames` of them, from a slot of its own. */
static size_t payload, frame, frames, slot, window;
static bool is_udp;
static char memory[MIB];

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

/* The inner loop of a CRC and nothing else. On other processors it is a plain sum. */
static uint32_t checksum(const char *bytes)
{
#if defined __VPCLMULQDQ__ && defined __AVX2__
    typedef __m256i Lanes;
#define FOLD(x) (_mm256_clmulepi64_epi128(x, factor, 0) ^ _mm256_clmulepi64_epi128(x, factor, 0x11))
#elif defined __PCLMUL__
    typedef __m128i Lanes;
#define FOLD(x) (_mm_clmulepi64_si128(x, factor, 0) ^ _mm_clmulepi64_si128(x, factor, 0x11))
#else
    typedef long long Lanes __attribute__((vector_size(16)));
#define FOLD(x) (x + factor)
#endif
    const Lanes factor = (Lanes){} + 0x154442bd5;
    Lanes sums[4] = {}, next;
    for (size_t at = 0; at < payload; at += sizeof sums) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            memcpy(&next, bytes + at + i * sizeof next, sizeof next);
            sums[i] = FOLD(sums[i]) ^ next;
        }
    }
    return (sums[0] ^ sums[1] ^ sums[2] ^ sums[3])[0];
}

/* Where the next payload lies in `memory`. */
static char *next_place(void)
{
    static size_t at;
    return memory + (at = (at + payload) % MIB);
}

static void receive(int fd)
{
    /* AMD's processors copy slowly to an address that is just beyond the source's within a page. */
    char *const bytes = (char *)aligned_alloc(4 * KIB, MIB) + 2 * KIB;
    struct sockaddr_in from;
    for (uint64_t total = 0, told = 0, kept = 0;;) {
        const ssize_t length = recvfrom(fd, bytes + kept, slot, MSG_DONTWAIT, (struct sockaddr *)&from,
                                        &(socklen_t){sizeof from});
        if (length == 0 || (length < 0 && errno == ECONNRESET))
            return;
        CHECK(length > 0 || errno == EAGAIN);
        if (length < 0)
            continue;
        const char *next = bytes;
        for (kept += length; kept >= frame; kept -= frame, next += frame) {
            CHECK(!memcmp(next + frame - TRAILER, &(uint32_t){checksum(next + HEADERS)}, TRAILER));
            memcpy(next_place(), next + HEADERS, payload);
        }
        if (next > bytes)
            memmove(bytes, next, kept);
        if ((total += length) - told >= window / 4) {
            told = total;
            sendto(fd, &told, sizeof told, MSG_NOSIGNAL, (struct sockaddr *)&from, is_udp ? sizeof from : 0);
        }
    }
}

static void fill(char *bytes)
{
    for (char *next = bytes; next < bytes + frames * frame; next += frame) {
        memcpy(next + HEADERS, next_place(), payload);
        memcpy(next + frame - TRAILER, &(uint32_t){checksum(next + HEADERS)}, TRAILER);
    }
}

/* The receiver has the lines of a slot that has been lent, and would give them up one by one. */
static void copy_past_caches(char *to, const char *from, size_t length)
{
#ifdef __x86_64__
    for (size_t at = 0; at < length; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(to + at), _mm_load_si128((const __m128i *)(from + at)));
    _mm_sfence();
#else
    memcpy(to, from, length);
#endif
}

static void stream(int fd, bool is_lent)
{
    const ssize_t length = frames * frame;
    const size_t slots = window / length + 2;
    char *const pages = aligned_alloc(2 * MIB, 2 * MIB), *const bytes = aligned_alloc(4 * KIB, slot);
    int ends[2];
    madvise(pages, 2 * MIB, MADV_HUGEPAGE);
    memset(pages, 0, 2 * MIB);
    CHECK(!pipe(ends) && fcntl(ends[1], F_SETPIPE_SZ, slot) > 0);
    uint64_t sent = 0, read = 0;
    const double start = seconds();
    for (size_t call = 0; seconds() - start < 0.2;) {
        if (sent - read > window) {
            while (recv(fd, &read, sizeof read, MSG_DONTWAIT) > 0)
                continue;
            continue;
        }
        fill(bytes);
        if (is_lent) {
            char *const lent = pages + call++ % slots * slot;
            copy_past_caches(lent, bytes, length);
            CHECK(vmsplice(ends[1], &(struct iovec){lent, length}, 1, 0) == length);
            CHECK(splice(ends[0], NULL, fd, NULL, length, 0) == length);
        } else {
            CHECK(send(fd, bytes, length, 0) == length);
        }
        sent += length;
    }
    printf("total %.1f\n", (double)(sent / frame * payload) / MIB / (seconds() - start));
}

int main(int argc, char **argv)
{
    CHECK(argc == 6);
    is_udp = !strcmp(argv[2], "udp");
    payload = is_udp ? KIB : 32 * KIB, frame = HEADERS + payload + TRAILER, frames = is_udp ? 61 : 8;
    slot = (frames * frame + 4 * KIB - 1) & -(4 * KIB), window = MIB;
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[5])), {inet_addr(argv[4])}};
    struct sockaddr *const to = (struct sockaddr *)&address;
    int fd = socket(AF_INET, is_udp ? SOCK_DGRAM : SOCK_STREAM, 0), buffer;
    for (size_t i = 0; i < sizeof memory; i++)
        memory[i] = i % 251;
    if (is_udp) {
        set_option(fd, SOL_SOCKET, SO_RCVBUF, 4 * MIB);
        set_option(fd, SOL_SOCKET, SO_SNDBUF, 4 * MIB);
        set_option(fd, SOL_UDP, UDP_GRO, 1);
        set_option(fd, SOL_UDP, UDP_SEGMENT, frame);
        CHECK(!getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer, &(socklen_t){sizeof buffer}));
        window = buffer / 2 < MIB ? buffer / 2 : MIB;
    } else {
        set_option(fd, SOL_TCP, TCP_NODELAY, 1);
    }
    if (!strcmp(argv[1], "receive")) {
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
        CHECK(!bind(fd, to, sizeof address));
        CHECK(is_udp || (!listen(fd, 1) && (fd = accept(fd, NULL, NULL)) >= 0));
        receive(fd);
    } else {
        CHECK(!connect(fd, to, sizeof address));
        stream(fd, !strcmp(argv[3], "lent"));
    }
}
