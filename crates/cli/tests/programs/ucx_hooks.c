/* A preload that gives a program UCX's memory hooks. It fails the program unless they see its unmapping. */

#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>

#include "check.h"

enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };

static void *volatile last_unmapped;

static void on_unmapped(int type, void **event, void *unused) { last_unmapped = *event; }

__attribute__((constructor)) static void install(void)
{
    /* It then comes after the C library, as it does in a program that links only to MPI. */
    void *library = dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL);
    CHECK(library);
    int (*set_handler)(int, int, void *, void *) = dlsym(library, "ucm_set_event_handler");
    CHECK(set_handler && !set_handler(UCM_EVENT_VM_UNMAPPED, 0, on_unmapped, NULL));
}

/* By now the program's regions are pinned. */
__attribute__((destructor)) static void check_hooks(void)
{
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!munmap(page, 1) && last_unmapped == page);
    /* They must see what glibc unmaps for itself too. */
    CHECK(mallopt(M_MMAP_MAX, 100));
    void *volatile block = malloc(100 << 20);
    last_unmapped = NULL;
    free(block);
    CHECK(last_unmapped);
}
