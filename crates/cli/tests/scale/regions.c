/* Many memory regions, and a large one. */

#include "scale.h"

#include <sys/mman.h>

#define PAGE 4096
/* The number of regions that are written to while timing. */
#define USED 64

/* A QP that is its own peer, so that one thread does the work of both ends. */
static struct ibv_qp *make_loop(void)
{
    open_device();
    struct ibv_qp *qp = make_qp(make_cq(USED, false), USED);
    connect_qp(qp, qp->qp_num);
    return qp;
}

/* The median time of a Write in microseconds, to regions that are spread over all `count`. */
static double write_time(struct ibv_qp *qp, struct ibv_mr *source, struct ibv_mr **mrs, int count)
{
    enum { TURNS = 200 };
    double times[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        double start = seconds();
        for (int i = 0; i < USED; i++) {
            struct card target = card_of(qp, mrs[count - 1 - i * (count / USED)]);
            post(qp, source, 8, &target);
        }
        complete(qp->send_cq, USED);
        times[turn] = (seconds() - start) / USED * 1e6;
    }
    CHECK(all_bytes_are(mrs[count - 1]->addr, 8, 'a'));
    return median(times, TURNS);
}

void many_regions(int count)
{
    CHECK(count > USED);
    struct ibv_qp *qp = make_loop();
    struct ibv_mr *source = make_region(8, 'a'), **mrs = shared(count * sizeof *mrs);
    uint64_t *words = shared(count * sizeof *words);
    for (int i = 0; i < USED; i++)
        mrs[i] = register_memory(&words[i], 8);
    report("alone_us", write_time(qp, source, mrs, USED));

    double memory = memory_kib(), start = seconds();
    for (int i = USED; i < count; i++)
        mrs[i] = register_memory(&words[i], 8);
    report("us_each", (seconds() - start) / (count - USED) * 1e6);
    report("crowded_us", write_time(qp, source, mrs, count));
    report("kib_each", (memory_kib() - memory) / (count - USED));
    for (int i = 0; i < count; i++)
        CHECK(!ibv_dereg_mr(mrs[i]));
}

void large_region(int mebibytes)
{
    size_t length = (size_t)mebibytes * MIB, pages = length / getpagesize(), touched = 0;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    struct ibv_qp *qp = make_loop();
    struct ibv_mr *source = make_region(PAGE, 'a');

    double start = seconds();
    struct ibv_mr *mr = register_memory(memory, length);
    report("us", (seconds() - start) * 1e6);
    unsigned char *resident = malloc(pages);
    CHECK(resident && !mincore(memory, length, resident));
    for (size_t i = 0; i < pages; i++)
        touched += resident[i] & 1;
    report("pages_touched", touched);

    struct card end = card_of(qp, mr);
    end.address += length - PAGE;
    post(qp, source, PAGE, &end);
    complete(qp->send_cq, 1);
    CHECK(all_bytes_are(memory + length - PAGE, PAGE, 'a'));
}
