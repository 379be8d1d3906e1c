/* Processes that work together, and what they use. */

#include "scale.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

int rank;
static struct {
    pthread_barrier_t barrier;
    int size;
    double values[];
} * team;

void *shared(size_t bytes)
{
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

void form_team(int size)
{
    pthread_barrierattr_t attributes;
    team = shared(sizeof *team + size * sizeof *team->values);
    team->size = size;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    CHECK(!pthread_barrier_init(&team->barrier, &attributes, size));
    for (rank = 0; rank < size; rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (!child) {
            CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
            return;
        }
    }
    for (int status; wait(&status) > 0;)
        CHECK(status == 0);
    exit(0);
}

void meet(void) { pthread_barrier_wait(&team->barrier); }

double team_sum(double value)
{
    double sum = 0;
    team->values[rank] = value;
    meet();
    for (int i = 0; i < team->size; i++)
        sum += team->values[i];
    meet();
    return sum;
}

void pin(int number)
{
    cpu_set_t given, one;
    CHECK(!sched_getaffinity(getppid(), sizeof given, &given));
    number %= CPU_COUNT(&given);
    CPU_ZERO(&one);
    for (int cpu = 0; number >= 0; cpu++) {
        if (CPU_ISSET(cpu, &given) && number-- == 0)
            CPU_SET(cpu, &one);
    }
    CHECK(!sched_setaffinity(0, sizeof one, &one));
}

void report(const char *name, double value)
{
    if (rank == 0)
        printf("%s %.4f\n", name, value);
}

double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int compare(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double median(double *values, int count)
{
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}

double memory_kib(void)
{
    char line[256];
    double sum = 0, kib;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    CHECK(file);
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "Pss_Anon: %lf", &kib) == 1 || sscanf(line, "Pss_Shmem: %lf", &kib) == 1)
            sum += kib;
    }
    fclose(file);
    CHECK(sum > 0);
    return sum;
}

int count_own(const char *folder)
{
    char path[32];
    int count = 0;
    snprintf(path, sizeof path, "/proc/self/%s", folder);
    DIR *entries = opendir(path);
    CHECK(entries);
    for (struct dirent *entry; (entry = readdir(entries));)
        count += entry->d_name[0] != '.';
    closedir(entries);
    return count;
}
