/* Checking that a region has kept its pages. */
#include "suite.h"

#include <sys/mman.h>

/* An allocator writes its own words at the start of a block that has been freed. */
#define SKIPPED 64

struct end *settled_pair(size_t size)
{
    struct end *e = pair(.size = size);
    REPEAT(i, 2)
        works(e);
    memset(e->buf, UNTOUCHED, size);
    barrier();
    return e;
}

struct ibv_mr *register_filled(struct end *e, uint8_t *bytes, size_t size)
{
    fill(bytes + SKIPPED, size - SKIPPED, 1);
    return MADE(ibv_reg_mr(e->pd, bytes, size, FULL_ACCESS));
}

uint8_t *map_in_place(uint8_t *old, size_t size)
{
    const size_t lead = (uintptr_t)old % getpagesize();
    uint8_t *new = mmap(old - lead, lead + size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    CHECK(new == old - lead);
    return memset(old, UNTOUCHED, size);
}

static void use_from_afar(struct end *e, size_t size)
{
    const size_t length = size - SKIPPED;
    perform(e, IBV_WR_RDMA_READ, .to = SKIPPED, .length = length);
    FILLED(e->buf, length, 1);
    fill(e->buf, length, 2);
    perform(e, IBV_WR_RDMA_WRITE, .to = SKIPPED, .length = length);
    perform(e, IBV_WR_RDMA_WRITE, .at = 3, .to = SKIPPED + 3, .length = 21);
    perform(e, IBV_WR_SEND, .length = length);
    if (has(ATOMIC)) {
        const uint64_t word = *(uint64_t *)e->buf;
        perform(e, IBV_WR_ATOMIC_FETCH_AND_ADD, .to = SKIPPED, .length = 8, .compare_add = 5);
        perform(e, IBV_WR_ATOMIC_CMP_AND_SWP, .to = SKIPPED, .length = 8, .compare_add = word + 5,
                .swap = word);
        EQ(*(uint64_t *)e->buf, word + 5);
    }
    memset(e->buf, 0, length);
    post_receive(e, 1, 0, length);
    barrier();
    received(e, 1);
    FILLED(e->buf, length, 2);
}

void check_pinned(struct end *e, struct ibv_mr *mr, size_t size, const uint8_t *same,
                  const uint8_t *other)
{
    struct ibv_sge all = {0};
    if (server) {
        all = (struct ibv_sge){(uintptr_t)mr->addr + SKIPPED, size - SKIPPED, mr->lkey};
        OK(post_receive_list(e, 1, &all, 1));
    }
    advertise(e, mr);
    if (client) {
        use_from_afar(e, size);
        return;
    }
    received(e, 1);
    barrier();
    perform(e, IBV_WR_SEND, .list = &all, .entries = 1);
    if (same)
        FILLED(same + SKIPPED, size - SKIPPED, 2);
    if (other)
        PRISTINE(other, size);
    OK(ibv_dereg_mr(mr));
}
