/* Reaches the device's files through each kind of call that the C library has for paths. */
#include "check.h"

#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#define DEVICE "/sys/class/infiniband/sv0"
#define PORT DEVICE "/ports/1"
#define STATE "4: ACTIVE\n"

static bool holds(int fd, const char *expected)
{
    char text[64] = "";
    return read(fd, text, sizeof text - 1) > 0 && !close(fd) && !strcmp(text, expected);
}

static bool lists(DIR *folder, const char *name)
{
    int found = 0;
    CHECK(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        found += !strcmp(entry->d_name, name);
    return !closedir(folder) && found == 1;
}

static void opening(void)
{
    char text[64];
    CHECK(holds(open(PORT "/state", O_RDONLY), STATE));
    CHECK(holds(open("//sys/./class/net/../infiniband/sv0/ports/1/state", O_RDONLY), STATE));
    CHECK(holds(syscall(SYS_openat, AT_FDCWD, PORT "/state", O_RDONLY), STATE));
    CHECK(holds(openat(open("/sys/class", O_RDONLY), "infiniband/sv0/ports/1/state", 0), STATE));
    CHECK(holds(openat(open(PORT, O_RDONLY), "../1/state", O_RDONLY), STATE));
    FILE *file = fopen(PORT "/state", "r");
    CHECK(file && fgets(text, sizeof text, file) && !strcmp(text, STATE));
    CHECK(open(PORT "/state", O_WRONLY) == -1 && errno == EACCES);
    CHECK(open(PORT "/absent", O_RDONLY) == -1 && errno == ENOENT);
}

static void an_empty_gid(void)
{
    char text[64];
    CHECK(holds(open(PORT "/gids/100", O_RDONLY), "0000:0000:0000:0000:0000:0000:0000:0000\n"));
    int fd = open(PORT "/gid_attrs/types/100", O_RDONLY);
    CHECK(fd >= 0 && read(fd, text, sizeof text) == -1 && errno == EINVAL);
}

static void looking(void)
{
    struct stat status;
    struct statx extended;
    char target[PATH_MAX];
    CHECK(!stat(DEVICE, &status) && S_ISDIR(status.st_mode));
    CHECK(!lstat(DEVICE, &status) && S_ISLNK(status.st_mode));
    CHECK(!fstatat(AT_FDCWD, PORT "/state", &status, 0) && S_ISREG(status.st_mode));
    CHECK(!statx(AT_FDCWD, PORT, 0, STATX_TYPE, &extended) && S_ISDIR(extended.stx_mode));
    CHECK(!access(PORT "/state", R_OK) && !euidaccess(PORT, X_OK));
    CHECK(listxattr(PORT, NULL, 0) >= 0 || errno != ENOENT);
    CHECK(readlink(DEVICE, target, sizeof target) > 0 && !strncmp(target, "../../devices/", 14));
    CHECK(realpath(PORT, target) && !strncmp(target, "/sys/devices/", 13));
    CHECK(!chdir(PORT) && holds(open("state", O_RDONLY), STATE));
    CHECK(!strcmp(getcwd(NULL, 0), target));
    CHECK(!chdir("/sys") && holds(open("class/infiniband/sv0/ports/1/state", O_RDONLY), STATE));
}

static int stop_at_state(const char *path, const struct stat *status, int kind, struct FTW *at)
{
    (void)status, (void)kind, (void)at;
    return !strcmp(path, PORT "/state");
}

static void listing(void)
{
    CHECK(lists(opendir("/sys/class"), "infiniband"));
    CHECK(lists(fdopendir(open("/dev", O_RDONLY)), "infiniband"));
    CHECK(lists(opendir("/sys/class/net/lo/device/infiniband"), "sv0"));
    CHECK(lists(opendir(DEVICE "/device/net"), "lo"));

    struct dirent **entries;
    CHECK(scandir(DEVICE "/ports", &entries, NULL, alphasort) == 3);
    glob_t found;
    CHECK(!glob("/sys/class/inf*/*/ports/*/state", 0, NULL, &found) && found.gl_pathc == 1);
    CHECK(!strcmp(found.gl_pathv[0], PORT "/state"));
    CHECK(nftw(PORT, stop_at_state, 8, FTW_PHYS) == 1);
    FTS *walk = fts_open((char *[]){PORT, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    FTSENT *entry;
    while ((entry = fts_read(walk)) && strcmp(entry->fts_name, "state"))
        ;
    CHECK(entry && holds(open(entry->fts_accpath, O_RDONLY), STATE));
}

int main(void)
{
    opening();
    an_empty_gid();
    looking();
    listing();
    return 0;
}
