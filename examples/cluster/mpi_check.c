/*
 * An MPI job that checks every byte of its point-to-point, collective and one-sided traffic.
 *
 *   mpicc mpi_check.c
 *   softverbs cluster --hosts 3 --expect-traffic -- mpirun -H node1,node2,node3 ./a.out
 */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 64 * 1024 };

static int rank, ranks, left, right;
static unsigned mine[WORDS], got[WORDS];

static unsigned word(int owner, int round, int index)
{
    return 2654435761u * (unsigned)index + 40503u * (unsigned)owner + (unsigned)round;
}

static void fill(unsigned *words, int count, int owner, int round)
{
    for (int i = 0; i < count; i++)
        words[i] = word(owner, round, i);
}

static void require(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "rank %d: wrong data in %s\n", rank, what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void expect(const unsigned *words, int count, int owner, int round, const char *what)
{
    for (int i = 0; i < count; i++)
        require(words[i] == word(owner, round, i), what);
}

/* The sizes cross from inline to eager to rendezvous protocols. */
static void point_to_point(void)
{
    for (int count = 1; count <= WORDS; count *= 16) {
        fill(mine, count, rank, count);
        MPI_Sendrecv(mine, count, MPI_UNSIGNED, right, 0, got, count, MPI_UNSIGNED, left, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        expect(got, count, left, count, "MPI_Sendrecv");
    }
}

/* Their addresses come back with other pages or with the same, and the cache of registrations must know. */
static void freed_buffers(void)
{
    for (int round = 0; round < 12; round++) {
        const int count = WORDS << round / 3 % 2;
        unsigned *out = malloc(count * sizeof *out), *in = malloc(count * sizeof *in);
        fill(out, count, rank, round);
        MPI_Sendrecv(out, count, MPI_UNSIGNED, right, 0, in, count, MPI_UNSIGNED, left, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        expect(in, count, left, round, "a buffer from malloc");
        free(round % 2 ? in : out);
        free(round % 2 ? out : in);
    }
}

static void collectives(void)
{
    fill(mine, WORDS, rank, 2);
    MPI_Allreduce(mine, got, WORDS, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < WORDS; i++) {
        for (int owner = 0; owner < ranks; owner++)
            got[i] -= word(owner, 2, i);
        require(got[i] == 0, "MPI_Allreduce");
    }

    int share = WORDS / ranks;
    for (int peer = 0; peer < ranks; peer++)
        fill(mine + peer * share, share, rank, peer);
    MPI_Alltoall(mine, share, MPI_UNSIGNED, got, share, MPI_UNSIGNED, MPI_COMM_WORLD);
    for (int peer = 0; peer < ranks; peer++)
        expect(got + peer * share, share, peer, rank, "MPI_Alltoall");
}

static void one_sided(void)
{
    static unsigned exposed[WORDS + 1];
    const unsigned one = 1;
    MPI_Win window;
    MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, MPI_COMM_WORLD,
                   &window);
    fill(mine, WORDS, rank, 3);

    MPI_Win_fence(0, window);
    MPI_Put(mine, WORDS, MPI_UNSIGNED, right, 0, WORDS, MPI_UNSIGNED, window);
    MPI_Accumulate(&one, 1, MPI_UNSIGNED, 0, WORDS, 1, MPI_UNSIGNED, MPI_SUM, window);
    MPI_Win_fence(0, window);
    expect(exposed, WORDS, left, 3, "MPI_Put");
    require(exposed[WORDS] == (rank == 0 ? (unsigned)ranks : 0), "MPI_Accumulate");

    MPI_Get(got, WORDS, MPI_UNSIGNED, right, 0, WORDS, MPI_UNSIGNED, window);
    MPI_Win_fence(0, window);
    expect(got, WORDS, rank, 3, "MPI_Get");
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    point_to_point();
    freed_buffers();
    collectives();
    one_sided();
    printf("rank %d of %d verified\n", rank, ranks);
    return MPI_Finalize();
}
