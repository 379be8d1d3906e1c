/* A program with no use for RDMA must not notice the preload. Each call here is the first of its name. */

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

static void make_calls(void)
{
    struct stat status;
    struct sockaddr_in nobody = {AF_INET, htons(1), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(fd, (struct sockaddr *)&nobody, sizeof nobody) && errno == ECONNREFUSED);
    CHECK(!close(dup(fd)) && !close(fd) && !stat("/", &status) && !access("/", F_OK));
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!mprotect(page, 1, PROT_NONE) && !munmap(page, 1));
    CHECK(signal(SIGSEGV, SIG_DFL) == SIG_DFL);
}

/* These load the library. */
static void look_for_rdma(void)
{
    CHECK(!closedir(opendir("/sys/class/infiniband")));
    CHECK(!close(socket(27, SOCK_STREAM, 0)));
}

static void *load(void *path) { return dlopen(path, RTLD_NOW); }

/* dlopen holds the loader's lock while it waits for the contents of a FIFO. */
static void call_while_another_thread_loads(char *fifo)
{
    pthread_t thread;
    CHECK(!mkfifo(fifo, 0600) && !pthread_create(&thread, NULL, load, fifo));
    int writer = creat(fifo, 0);
    CHECK(writer >= 0);
    make_calls();
    CHECK(!close(writer) && !pthread_join(thread, NULL) && !unlink(fifo));
}

int main(int argc, char **argv)
{
    static const char missing[] = "/no/such/plugin.so";
    if (!strcmp(argv[1], "lock")) {
        call_while_another_thread_loads(argv[2]);
        return 0;
    }
    CHECK(!dlerror() && !dlopen(missing, RTLD_NOW));
    const char *text = strcmp(argv[1], "pending") ? dlerror() : NULL;
    make_calls();
    look_for_rdma();
    text = text ?: dlerror();
    CHECK(text && !strncmp(text, missing, strlen(missing)) && !dlerror());
}
