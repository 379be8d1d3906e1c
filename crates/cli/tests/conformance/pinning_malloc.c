/* Regions in blocks that are freed. They part from the program's memory just when its pages go. */
#include "suite.h"

#include <malloc.h>
#include <pthread.h>

#define SIZE (512 * KIB)

#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wuse-after-free"

/* Keeps the compiler from leaving out a block that is only allocated and freed. */
static uint8_t *allocate(size_t size)
{
    uint8_t *volatile block = MADE(malloc(size));
    return block;
}

static uint8_t *another_block(void) { return memset(allocate(SIZE), UNTOUCHED, SIZE); }

CASE(a_region_outlives_its_mapped_block, ANY)
{
    CHECK(mallopt(M_MMAP_THRESHOLD, SIZE / 2));
    struct end *e = settled_pair(SIZE);
    REPEAT(way, 4) {
        doing("way %u", way);
        uint8_t *block = way == 1 ? MADE(aligned_alloc(64 * KIB, SIZE)) : allocate(SIZE);
        struct ibv_mr *mr = server ? register_filled(e, block, SIZE) : NULL;
        uint8_t *same = NULL;
        if (way < 2)
            free(block);
        else if (way == 2)
            same = MADE(realloc(block, 64 * SIZE));
        else
            free(MADE(realloc(block, SIZE / 4)));
        check_pinned(e, mr, SIZE, same, same == block ? NULL : map_in_place(block, SIZE));
    }
}

/* glibc raises that threshold whenever anybody frees such a block. */
CASE(long_blocks_still_get_mappings_of_their_own, ANY)
{
    works(pair());
    const size_t before = mallinfo2().hblks;
    REPEAT(i, 4)
        allocate(MIB);
    EQ(mallinfo2().hblks, before + 4);
}

static void *check_heap(void *end)
{
    struct end *e = end;
    /* The library's short blocks come from this hole, or they would keep the heap from shrinking. */
    uint8_t *hole = allocate(SIZE / 2);
    allocate(SIZE);
    free(hole);
    REPEAT(way, 6) {
        doing("way %u", way);
        uint8_t *lead = allocate(SIZE), *block = allocate(SIZE);
        uint8_t *spacer = way ? allocate(SIZE) : NULL, *same = NULL, *other = NULL;
        struct ibv_mr *mr = server ? register_filled(e, block, SIZE) : NULL;
        if (way == 4) {
            /* The block stays in the heap, so its next user has the same pages. */
            free(block);
            same = allocate(SIZE);
            CHECK(same == block);
        } else {
            if (way == 3)
                CHECK(realloc(lead, 16) == lead);
            else
                free(lead);
            free(block);
            /* A block that grows into the top gives nothing back yet. */
            if (way == 5)
                CHECK(realloc(spacer, SIZE + 64) == spacer);
            if (way == 2)
                CHECK(malloc_trim(0));
            else
                free(spacer);
            lead = allocate(SIZE - (way == 3) * 32);
            other = another_block();
        }
        /* The block's last page may be the spacer's first. */
        check_pinned(e, mr, SIZE - 64 * KIB, same, other);
    }
    return NULL;
}

static struct end *pair_with_a_trimmed_heap(void)
{
    CHECK(mallopt(M_MMAP_THRESHOLD, 4 * SIZE) && mallopt(M_TRIM_THRESHOLD, SIZE));
    return pair(.size = SIZE);
}

CASE(a_region_outlives_the_trimming_of_the_heap, ANY) { check_heap(pair_with_a_trimmed_heap()); }

CASE(a_region_outlives_the_trimming_of_a_threads_heap, ANY)
{
    pthread_t thread;
    OK(pthread_create(&thread, NULL, check_heap, pair_with_a_trimmed_heap()));
    OK(pthread_join(thread, NULL));
}

/* A short block that has been freed keeps its place until a long one is, and then the heap shrinks. */
CASE(a_region_outlives_a_heap_that_shrinks_late, ANY)
{
    struct end *e = pair_with_a_trimmed_heap();
    uint8_t *hole = allocate(SIZE / 2), *shorts[SIZE / 64];
    allocate(SIZE);
    uint8_t *lead = allocate(SIZE), *block = allocate(SIZE);
    /* These use up the heap's holes, so that the last come after the block. */
    EACH(it, shorts)
        *it = allocate(64);
    free(hole);
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, block, SIZE, FULL_ACCESS));
    /* The thread's cache, which would hold on to its blocks, is filled with others. */
    uint8_t *cached[16];
    EACH(it, cached)
        *it = allocate(64);
    EACH(it, cached)
        free(*it);
    free(lead);
    EACH(it, shorts)
        free(*it);
    free(block);
    CHECK((uint8_t *)sbrk(0) < block);
    uint8_t *other = memset(allocate(3 * SIZE), UNTOUCHED, 3 * SIZE);
    advertise(e, mr);
    if (client) {
        fill(e->buf, SIZE, 1);
        perform(e, IBV_WR_RDMA_WRITE, .length = SIZE);
        perform(e, IBV_WR_RDMA_READ, .length = 8);
    }
    barrier();
    PRISTINE(other, 3 * SIZE);
    OK(ibv_dereg_mr(mr));
}

/* Caches of registrations that have no memory hooks rely on this. */
CASE(a_heap_that_is_never_trimmed_keeps_its_regions, ANY)
{
    CHECK(mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, -1));
    struct end *e = pair(.size = SIZE);
    uint8_t *block = allocate(SIZE);
    struct ibv_mr *mr = server ? register_filled(e, block, SIZE) : NULL;
    REPEAT(i, 3) {
        free(block);
        CHECK(allocate(SIZE) == block);
    }
    check_pinned(e, mr, SIZE, block, NULL);
}

/* It holds for any allocator that gives long blocks back to the kernel, at once or later. */
CASE(a_region_outlives_its_block_in_any_allocator, ANY)
{
    struct end *e = pair(.size = SIZE);
    uint8_t *block = allocate(40 * MIB), *others[8];
    struct ibv_mr *mr = server ? register_filled(e, block, SIZE) : NULL;
    free(block);
    /* These push the block out of AddressSanitizer's quarantine, and one is likely to take its place. */
    REPEAT(i, 8)
        free(allocate(40 * MIB));
    EACH(other, others)
        *other = memset(allocate(40 * MIB), UNTOUCHED, SIZE);
    check_pinned(e, mr, SIZE, NULL, NULL);
    EACH(other, others) {
        PRISTINE(*other, SIZE);
        free(*other);
    }
}

CASE(a_block_that_moves_keeps_its_bytes_in_any_allocator, ANY)
{
    struct end *e = pair(.size = SIZE);
    uint8_t *block = allocate(SIZE);
    struct ibv_mr *mr = register_filled(e, block, SIZE);
    fill(block, SIZE, 3);
    block = MADE(realloc(block, 8 * SIZE));
    FILLED(block, SIZE, 3);
    free(block);
    OK(ibv_dereg_mr(mr));
}
