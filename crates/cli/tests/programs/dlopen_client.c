/* Loads libibverbs by the given name at run time, as NCCL does, and prints the first device. */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define LOAD(name) ((__typeof__(name) *)dlvsym(library, #name, "IBVERBS_1.1"))

int main(int argc, char **argv)
{
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library || !LOAD(ibv_wc_status_str)) {
        puts(dlerror());
        return 1;
    }
    /* Programs call this while reporting an error, and it may be their first call. */
    errno = EDOM;
    if (!LOAD(ibv_wc_status_str)(IBV_WC_SUCCESS) || errno != EDOM) {
        puts("the first call changed errno");
        return 1;
    }
    puts(LOAD(ibv_get_device_name)(LOAD(ibv_get_device_list)(NULL)[0]));
    return 0;
}
