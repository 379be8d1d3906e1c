// Times an MPI operation at each size, and prints "SIZE MICROSECONDS" for each.
// usage: mpi_times pingpong|allreduce|alltoall MILLISECONDS SIZE...
// The time of a ping-pong is one way. In an all-to-all each rank sends SIZE bytes to each.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks;
static char *sent, *received;

static void pingpong(int size)
{
    if (rank == 0)
        MPI_Send(sent, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    if (rank < 2)
        MPI_Recv(received, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(sent, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void allreduce(int size)
{
    MPI_Allreduce(sent, received, size / sizeof(long), MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
}

static void alltoall(int size)
{
    MPI_Alltoall(sent, size, MPI_BYTE, received, size, MPI_BYTE, MPI_COMM_WORLD);
}

// The seconds that the slowest rank takes for `count` operations.
static double time_of(void (*operation)(int), int size, long count)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long done = 0; done < count; done++)
        operation(size);
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    void (*operation)(int) = !strcmp(argv[1], "pingpong")    ? pingpong
                             : !strcmp(argv[1], "allreduce") ? allreduce
                                                             : alltoall;
    for (int at = 3; at < argc; at++) {
        int size = atoi(argv[at]);
        size_t room = (size_t)size * ranks;
        sent = memset(malloc(room), 1, room);
        received = memset(malloc(room), 0, room);
        // The first operation makes connections and registers memory. Then the count doubles
        // until it fills the time, and the median of three such runs counts.
        time_of(operation, size, 1);
        long count = 1;
        double a, b, c;
        while ((a = time_of(operation, size, count)) < atof(argv[2]) / 1e3)
            count *= 2;
        b = time_of(operation, size, count);
        c = time_of(operation, size, count);
        double seconds = (a < b) == (b < c) ? b : (b < a) == (a < c) ? a : c;
        if (rank == 0)
            printf("%d %.4f\n", size, seconds * 1e6 / count / (operation == pingpong ? 2 : 1));
        free(sent);
        free(received);
    }
    MPI_Finalize();
}
