#include "scale.h"

static const struct {
    const char *name, *size;
    void (*run)(int size);
} cases[] = {
    {"qps", "COUNT", many_qps},
    {"connections", "COUNT", many_connections},
    {"processes", "COUNT", many_processes},
    {"regions", "COUNT", many_regions},
    {"region", "MEBIBYTES", large_region},
    {"malloc", "REGIONS", malloc_beside_regions},
    {"threads", "COUNT", many_threads},
    {"epoll", "MILLISECONDS", asleep_in_epoll},
    {"peers", "COUNT", empty_poll_beside_peers},
    {"idle", "MILLISECONDS", idle_process},
};

int main(int argc, char **argv)
{
    const int count = sizeof cases / sizeof *cases;
    for (int i = 0; i < count; i++) {
        if (argc == 3 && !strcmp(argv[1], cases[i].name) && atoi(argv[2]) > 1) {
            cases[i].run(atoi(argv[2]));
            return 0;
        }
    }
    for (int i = 0; i < count; i++)
        fprintf(stderr, "usage: scale %s %s\n", cases[i].name, cases[i].size);
    return 2;
}
