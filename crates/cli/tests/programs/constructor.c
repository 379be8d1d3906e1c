/* Built as a library, probes the device in its constructor. Built with LOADER, loads that library. */
#ifdef LOADER
#include <dlfcn.h>

int main(int argc, char **argv) { return !dlopen(argv[1], RTLD_NOW); }
#else
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/stat.h>

__attribute__((constructor)) static void probe(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct stat threads;
    if (list && !ibv_close_device(ibv_open_device(*list)) && !stat("/proc/self/task", &threads))
        printf("threads: %d\n", (int)threads.st_nlink - 2);
}
#endif
