/* A region keeps the pages that it was registered with, whatever is then done to their addresses. */
#include "suite.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#define SIZE (256 * KIB)
#define PART (SIZE / 4)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

/* Where the program has the region's pages after a change, and memory that the region must not reach. */
struct outcome {
    uint8_t *same, *other;
};

struct scenario {
    const char *name;
    uint8_t *(*map)(void);
    struct outcome (*change)(uint8_t *);
};

#define SCENARIO(map, change) {#map " " #change, map, change}

static uint8_t *private(void) { return map_buffer(SIZE); }

static uint8_t *mapped(int flags, int fd)
{
    uint8_t *bytes = mmap(NULL, SIZE, READ_WRITE, flags, fd, 0);
    CHECK(bytes != MAP_FAILED);
    return bytes;
}

static uint8_t *shared(void) { return mapped(MAP_SHARED | MAP_ANONYMOUS, -1); }

static uint8_t *second_mapping;

static uint8_t *file(int flags)
{
    int fd = memfd_create("region", MFD_CLOEXEC);
    OK(ftruncate(fd, SIZE));
    second_mapping = mapped(MAP_SHARED, fd);
    uint8_t *bytes = mapped(flags, fd);
    close(fd);
    return bytes;
}

static uint8_t *shared_file(void) { return file(MAP_SHARED); }
static uint8_t *private_file(void) { return file(MAP_PRIVATE); }

/* Private, shared, private. */
static uint8_t *mixed(void)
{
    uint8_t *bytes = private();
    CHECK(mmap(bytes + PART, PART, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
          MAP_FAILED);
    return bytes;
}

/* Two objects that begin at the same address, and then private memory. */
static uint8_t *shared_twice(void)
{
    uint8_t *bytes = private();
    for (size_t length = 3 * PART; length > PART; length -= PART)
        CHECK(mmap(bytes, length, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == bytes);
    return bytes;
}

static uint8_t *partly_locked(void)
{
    uint8_t *bytes = private();
    OK(mlock(bytes + PART, getpagesize()));
    return bytes;
}

static uint8_t *attach_segment(void *address, int flags)
{
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    uint8_t *bytes = shmat(id, address, flags);
    OK(shmctl(id, IPC_RMID, NULL));
    CHECK(bytes != (void *)-1);
    return bytes;
}

static uint8_t *segment(void) { return attach_segment(NULL, 0); }

static uint8_t *above_the_break(void)
{
    sbrk(-(uintptr_t)sbrk(0) % getpagesize());
    return sbrk(SIZE);
}

static struct outcome only_other(uint8_t *bytes)
{
    return (struct outcome){.other = memset(bytes, UNTOUCHED, SIZE)};
}

static struct outcome unmap(uint8_t *bytes)
{
    OK(munmap(bytes, SIZE));
    return only_other(map_in_place(bytes, SIZE));
}

static struct outcome unmap_by_number(uint8_t *bytes)
{
    OK(syscall(SYS_munmap, bytes, SIZE));
    return only_other(map_in_place(bytes, SIZE));
}

static struct outcome unmap_in_parts(uint8_t *bytes)
{
    OK(munmap(bytes + PART, PART));
    OK(munmap(bytes + 3 * PART, PART - 1));
    return unmap(bytes);
}

static struct outcome unmap_the_end_first(uint8_t *bytes)
{
    OK(munmap(bytes + 3 * PART, PART));
    return unmap(bytes);
}

static struct outcome unmap_one_of_two(uint8_t *bytes)
{
    return (struct outcome){second_mapping, unmap(bytes).other};
}

static struct outcome protect_and_unmap(uint8_t *bytes)
{
    OK(mprotect(bytes, SIZE, PROT_NONE));
    return unmap(bytes);
}

static struct outcome map_over(uint8_t *bytes)
{
    CHECK(mmap(bytes, SIZE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) == bytes);
    return only_other(bytes);
}

/* The holes above it are filled, so that the kernel would put the next mapping in this one. */
static struct outcome map_over_a_hole(uint8_t *bytes)
{
    OK(munmap(bytes + PART, PART));
    uint8_t *plug;
    do
        plug = mmap(NULL, PART, PROT_NONE, ANONYMOUS, -1, 0);
    while (plug != MAP_FAILED && plug > bytes + PART);
    OK(munmap(plug, PART));
    return map_over(bytes);
}

static struct outcome detach(uint8_t *bytes)
{
    OK(shmdt(bytes));
    return only_other(map_in_place(bytes, SIZE));
}

static struct outcome attach_over(uint8_t *bytes)
{
    return only_other(attach_segment(bytes, SHM_REMAP));
}

static struct outcome lower_the_break(uint8_t *bytes)
{
    CHECK(sbrk(-SIZE) == bytes + SIZE);
    OK(brk(bytes + SIZE));
    return only_other(bytes);
}

static struct outcome move(uint8_t *bytes)
{
    uint8_t *moved = mremap(bytes, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map_buffer(2 * SIZE));
    CHECK(moved != MAP_FAILED);
    return (struct outcome){moved, map_in_place(bytes, SIZE)};
}

static struct outcome move_and_unmap(uint8_t *bytes) { return unmap(move(bytes).same); }

static struct outcome shrink(uint8_t *bytes)
{
    CHECK(mremap(bytes, SIZE, PART, 0) == bytes);
    OK(munmap(bytes, PART));
    return only_other(map_in_place(bytes, SIZE));
}

static struct outcome move_over(uint8_t *bytes)
{
    CHECK(mremap(private(), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, bytes) == bytes);
    return (struct outcome){.other = bytes};
}

static struct outcome advise_to_zero(uint8_t *bytes, int advice)
{
    OK(madvise(bytes, SIZE, advice));
    UNIFORM(bytes, SIZE, 0);
    return only_other(bytes);
}

static struct outcome discard(uint8_t *bytes) { return advise_to_zero(bytes, MADV_DONTNEED); }
static struct outcome punch(uint8_t *bytes) { return advise_to_zero(bytes, MADV_REMOVE); }

static struct outcome discard_shared(uint8_t *bytes)
{
    OK(madvise(bytes, SIZE, MADV_DONTNEED));
    return (struct outcome){.same = bytes};
}

static struct outcome free_and_reclaim(uint8_t *bytes)
{
    OK(madvise(bytes, SIZE, MADV_FREE));
    madvise(bytes, SIZE, MADV_PAGEOUT);
    return (struct outcome){.same = bytes};
}

static struct outcome make_read_only(uint8_t *bytes)
{
    OK(mprotect(bytes, SIZE, PROT_READ));
    return (struct outcome){.same = bytes};
}

static struct outcome protect_a_part(uint8_t *bytes)
{
    OK(mprotect(bytes + PART, PART, PROT_NONE));
    return (struct outcome){0};
}

static struct outcome protect_for_a_while(uint8_t *bytes)
{
    protect_a_part(bytes);
    OK(mprotect(bytes, SIZE, READ_WRITE));
    return (struct outcome){.same = bytes};
}

/* The kernel changes the pages before the hole, and then fails. */
static struct outcome protect_up_to_a_hole(uint8_t *bytes)
{
    OK(munmap(bytes + PART, PART));
    FAILS_WITH(mprotect(bytes, SIZE, PROT_NONE), ENOMEM);
    return (struct outcome){0};
}

/* As after a change of user, the process cannot then open its own /proc/self/mem. */
static struct outcome make_read_only_undumpable(uint8_t *bytes)
{
    OK(prctl(PR_SET_DUMPABLE, 0));
    return make_read_only(bytes);
}

static struct outcome fail_to_change(uint8_t *bytes)
{
    FAILS_WITH(munmap(bytes + 1, SIZE - 1), EINVAL);
    CHECK(mmap(bytes, SIZE, READ_WRITE, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
    EQ(errno, EBADF);
    FAILS_WITH(madvise(bytes, SIZE, MADV_REMOVE), EINVAL);
    CHECK(mremap(bytes, SIZE, PART, MREMAP_FIXED, NULL) == MAP_FAILED);
    return (struct outcome){.same = bytes};
}

static void check_scenarios(const struct scenario *scenarios, size_t count)
{
    struct end *e = settled_pair(SIZE);
    REPEAT(i, count) {
        doing("%s", scenarios[i].name);
        uint8_t *bytes = server ? scenarios[i].map() : NULL;
        struct ibv_mr *mr = server ? register_filled(e, bytes, SIZE) : NULL;
        struct outcome outcome = server ? scenarios[i].change(bytes) : (struct outcome){0};
        check_pinned(e, mr, SIZE, outcome.same, outcome.other);
    }
}

#define SCENARIOS(...)                                                                             \
    static const struct scenario scenarios[] = {__VA_ARGS__};                                      \
    check_scenarios(scenarios, COUNT(scenarios))

CASE(a_region_outlives_its_mapping, ANY)
{
    SCENARIOS(SCENARIO(private, unmap), SCENARIO(private, unmap_by_number),
              SCENARIO(private, unmap_in_parts), SCENARIO(private, map_over),
              SCENARIO(private, protect_and_unmap), SCENARIO(shared, unmap),
              SCENARIO(private_file, unmap), SCENARIO(mixed, unmap), SCENARIO(mixed, map_over),
              SCENARIO(partly_locked, unmap), SCENARIO(private, fail_to_change));
}

CASE(a_region_keeps_shared_pages_shared, ANY)
{
    SCENARIOS(SCENARIO(shared_file, unmap_one_of_two), SCENARIO(shared, discard_shared),
              SCENARIO(shared, make_read_only), SCENARIO(segment, detach),
              SCENARIO(private, attach_over), SCENARIO(shared, punch),
              SCENARIO(shared, map_over_a_hole), SCENARIO(shared_twice, unmap_the_end_first),
              SCENARIO(shared, protect_up_to_a_hole));
}

CASE(a_region_follows_its_pages, ANY)
{
    SCENARIOS(SCENARIO(private, move), SCENARIO(shared_file, move),
              SCENARIO(private, move_and_unmap), SCENARIO(private, shrink),
              SCENARIO(private, move_over));
}

CASE(a_region_keeps_pages_that_are_discarded, ANY)
{
    SCENARIOS(SCENARIO(private, discard), SCENARIO(private, free_and_reclaim),
              SCENARIO(above_the_break, lower_the_break));
}

CASE(a_region_ignores_protection, ANY)
{
    SCENARIOS(SCENARIO(private, make_read_only), SCENARIO(private, protect_a_part),
              SCENARIO(private, protect_for_a_while), SCENARIO(mixed, make_read_only),
              SCENARIO(private, protect_up_to_a_hole),
              SCENARIO(private, make_read_only_undumpable));
}

static uint8_t *toggled;
static volatile sig_atomic_t toggles;

static void toggle_protection(int signal)
{
    mprotect(toggled, SIZE, toggles++ % 2 ? READ_WRITE : PROT_READ);
}

/* The signals come while the thread is carrying out Reads. */
CASE(a_signal_handler_may_protect_a_region, ANY)
{
    struct end *e = settled_pair(SIZE);
    fill(e->buf, SIZE, server);
    barrier();
    if (client) {
        toggled = e->buf;
        OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = toggle_protection}, NULL));
        ualarm(1000, 1000);
        while (toggles < 200)
            perform(e, IBV_WR_RDMA_READ, .length = SIZE);
        ualarm(0, 0);
        OK(mprotect(e->buf, SIZE, READ_WRITE));
        FILLED(e->buf, SIZE, 1);
    }
    barrier();
}

/* libfabric watches its regions in this way, and expects no fault in them. */
CASE(a_region_has_no_faults_for_a_userfaultfd, ANY)
{
    struct end *e = settled_pair(SIZE);
    int watcher = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    uint8_t *bytes = mapped(ANONYMOUS, -1);
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, bytes, SIZE, FULL_ACCESS));
    /* Containers often deny it. */
    if (watcher >= 0) {
        struct uffdio_register range = {{(uintptr_t)bytes, SIZE}, UFFDIO_REGISTER_MODE_MISSING};
        OK(ioctl(watcher, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
        OK(ioctl(watcher, UFFDIO_REGISTER, &range));
    }
    advertise(e, mr);
    if (client) {
        fill(e->buf, SIZE, 1);
        perform(e, IBV_WR_RDMA_WRITE, .length = SIZE);
        perform(e, IBV_WR_RDMA_READ, .length = 8);
    }
    barrier();
    if (server)
        FILLED(bytes, SIZE, 1);
    OK(ibv_dereg_mr(mr));
    close(watcher);
}

CASE(regions_of_the_same_pages_stay_one, ANY)
{
    struct end *e = settled_pair(SIZE);
    uint8_t *bytes = private();
    struct ibv_mr *whole = MADE(ibv_reg_mr(e->pd, bytes, SIZE, FULL_ACCESS));
    struct ibv_mr *part = MADE(ibv_reg_mr(e->pd, bytes + PART + 100, PART, FULL_ACCESS));
    unmap(bytes);
    advertise(e, whole);
    if (client) {
        fill(e->buf, PART, 1);
        perform(e, IBV_WR_RDMA_WRITE, .to = PART + 100, .length = PART);
        perform(e, IBV_WR_RDMA_READ, .length = 8);
    }
    barrier();
    OK(ibv_dereg_mr(whole));
    advertise(e, part);
    if (client) {
        perform(e, IBV_WR_RDMA_READ, .at = PART, .length = PART);
        FILLED(e->buf + PART, PART, 1);
    }
    barrier();
    PRISTINE(bytes, SIZE);
    OK(ibv_dereg_mr(part));
}

CASE(new_rights_apply_to_the_old_pages, EXACT)
{
    struct end *e = settled_pair(SIZE);
    uint8_t *bytes = private();
    struct ibv_mr *mr = server ? register_filled(e, bytes, SIZE) : NULL;
    unmap(bytes);
    if (server)
        OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS));
    check_pinned(e, mr, SIZE, NULL, bytes);
}

CASE(a_region_outlives_its_allocated_buffer, EXACT)
{
    struct end *e = settled_pair(SIZE);
    void *first, *second, *(*allocate)() = MADE(dlsym(RTLD_DEFAULT, "ibv_alloc_buf"));
    uint8_t *bytes = MADE(allocate(e->pd, SIZE, &first));
    struct ibv_mr *mr = server ? register_filled(e, bytes, SIZE) : NULL;
    NEWER(ibv_free_buf)(first);
    check_pinned(e, mr, SIZE, NULL, only_other(MADE(allocate(e->pd, SIZE, &second))).other);
}

static size_t address_space(void)
{
    size_t pages = 0;
    FILE *statm = MADE(fopen("/proc/self/statm", "r"));
    EQ(fscanf(statm, "%zu", &pages), 1);
    fclose(statm);
    return pages * getpagesize();
}

CASE(kept_pages_go_with_their_region, SOLO)
{
    struct end *e = lone_end();
    size_t before = 0;
    REPEAT(round, 2000) {
        uint8_t *bytes = mapped(round % 2 ? ANONYMOUS : MAP_SHARED | MAP_ANONYMOUS, -1);
        struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, bytes + 1, SIZE - 2, FULL_ACCESS));
        OK(munmap(bytes + PART, PART));
        OK(munmap(bytes, SIZE));
        OK(ibv_dereg_mr(mr));
        before = before ?: address_space();
    }
    /* A thread's first allocation reserves up to 128 MiB. */
    CHECK(address_space() < before + 200 * MIB);
}

/* Each Write fills the whole region, so one that reached the new mapping would show in it. */
CASE(writes_in_flight_never_reach_a_new_mapping, NAK)
{
    struct end *e = settled_pair(SIZE);
    REPEAT(round, 20) {
        volatile uint8_t *bytes = private();
        struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, (void *)bytes, SIZE, FULL_ACCESS));
        advertise(e, mr);
        if (client) {
            memset(e->buf, 1, SIZE);
            while (!peer_waits())
                perform(e, IBV_WR_RDMA_WRITE, .length = SIZE);
        } else {
            UNTIL(bytes[SIZE - 1] == 1);
            (round % 2 ? discard : map_over)((void *)bytes);
        }
        barrier();
        PRISTINE((void *)bytes, SIZE);
        OK(ibv_dereg_mr(mr));
        OK(munmap((void *)bytes, SIZE));
    }
}

CASE(what_cannot_be_pinned_is_refused, SOLO)
{
    struct end *e = lone_end();
    NULL_WITH(ibv_reg_mr(e->pd, e->buf, 0, FULL_ACCESS), EINVAL);
    EQ(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, e->buf, 0, 0),
       IBV_REREG_MR_ERR_INPUT);
    int fd = memfd_create("short", MFD_CLOEXEC);
    OK(ftruncate(fd, PART));
    REPEAT(is_shared, 2) {
        uint8_t *bytes = mapped(is_shared ? MAP_SHARED : MAP_PRIVATE, fd);
        NULL_WITH(ibv_reg_mr(e->pd, bytes, PART + 1, FULL_ACCESS), EFAULT);
        NULL_WITH(ibv_reg_mr(e->pd, bytes + 2 * PART, 1, 0), EFAULT);
        OK(ibv_dereg_mr(MADE(ibv_reg_mr(e->pd, bytes, PART, FULL_ACCESS))));
    }
}

CASE(data_is_not_claimed_to_arrive_in_order, EXACT | SOLO)
{
    /* The flag asks for a mask of capabilities in place of a yes or no. */
    REPEAT(flags, 2)
        EQ(NEWER(ibv_query_qp_data_in_order)(lone_end()->qp, IBV_WR_RDMA_WRITE, flags), 0);
}
