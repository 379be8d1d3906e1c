/* The command line and the list of cases. */
#include "suite.h"

#include <getopt.h>
#include <stdio.h>

static const char usage[] = "usage: conformance --list\n"
                            "       conformance [OPTIONS] client|server CASE\n"
                            "  --list             print each case with the features that it needs\n"
                            "  --has A,B,...      the features of the link\n"
                            "  --device NAME      default: the first\n"
                            "  --local, --peer    IPv4 addresses; default: 127.0.0.1\n"
                            "  --local6, --peer6  IPv6 addresses; default: ::1\n"
                            "  --port N           the side channel's TCP port; default: 18600\n";

/* In the order of enum feature. */
static const char *const feature_names[] = {
    "manual",    "uc",       "ud",   "rnr", "nak",   "ib-cm", "iwarp", "atomic",
    "write-imm", "send-imm", "ipv6", "shm", "exact", "solo",  "wire",  "prompted",
    "paths",
    "allocated",
    "realtime",
    "root",
    "roce",
    "infiniband",
};

static struct {
    char *name;
    unsigned needs;
    void (*body)(void);
} cases[1024];
static unsigned case_count, link_features;
static const char *local6 = "::1", *peer6 = "::1";

bool client, server;
const char *device_name;
struct sockaddr_storage local_address, peer_address;

void add_case(const char *file, const char *name, unsigned needs, void (*body)(void))
{
    CHECK(case_count < COUNT(cases));
    CHECK(asprintf(&cases[case_count].name, "%.*s::%s", (int)strcspn(file, "."), file, name) > 0);
    cases[case_count].needs = needs;
    cases[case_count++].body = body;
}

bool has(unsigned features) { return (link_features & features) == features; }

static struct sockaddr_storage parse_address(int family, const char *text)
{
    struct sockaddr_storage address = {.ss_family = family};
    void *bytes = family == AF_INET ? (void *)&((struct sockaddr_in *)&address)->sin_addr
                                    : (void *)&((struct sockaddr_in6 *)&address)->sin6_addr;
    if (inet_pton(family, text, bytes) != 1)
        FAIL("bad address: %s", text);
    return address;
}

void use_ipv6(void)
{
    local_address = parse_address(AF_INET6, local6);
    peer_address = parse_address(AF_INET6, peer6);
}

static unsigned parse_features(char *list)
{
    unsigned features = 0;
    for (char *name; (name = strsep(&list, ","));) {
        unsigned bit = 0;
        while (strcmp(name, feature_names[bit]))
            if (++bit == COUNT(feature_names))
                FAIL("unknown feature: %s", name);
        features |= 1u << bit;
    }
    return features;
}

static void list_cases(void)
{
    REPEAT(i, case_count) {
        fputs(cases[i].name, stdout);
        REPEAT(bit, COUNT(feature_names))
            if (cases[i].needs & 1u << bit)
                printf(" %s", feature_names[bit]);
        putchar('\n');
    }
}

static int run_case(const char *name, uint16_t port)
{
    REPEAT(i, case_count) {
        if (strcmp(cases[i].name, name))
            continue;
        if (!has(cases[i].needs))
            FAIL("%s needs a feature that --has does not list", name);
        meet_peer(port);
        cases[i].body();
        barrier();
        destroy_ends();
        puts("passed");
        return 0;
    }
    FAIL("no such case: %s", name);
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"list", no_argument, NULL, 'L'},
        {"has", required_argument, NULL, 'h'},
        {"device", required_argument, NULL, 'd'},
        {"port", required_argument, NULL, 'n'},
        {"local", required_argument, NULL, 'a'},
        {"peer", required_argument, NULL, 'b'},
        {"local6", required_argument, NULL, 'A'},
        {"peer6", required_argument, NULL, 'B'},
        {0},
    };
    uint16_t port = 18600;
    bool understood = true;
    setlinebuf(stdout);
    local_address = peer_address = parse_address(AF_INET, "127.0.0.1");
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'L': list_cases(); return 0;
        case 'h': link_features = parse_features(optarg); break;
        case 'd': device_name = optarg; break;
        case 'n': port = atoi(optarg); break;
        case 'a': local_address = parse_address(AF_INET, optarg); break;
        case 'b': peer_address = parse_address(AF_INET, optarg); break;
        case 'A': local6 = optarg; break;
        case 'B': peer6 = optarg; break;
        default: understood = false;
        }
    }
    if (understood && argc - optind == 2) {
        client = !strcmp(argv[optind], "client");
        server = !strcmp(argv[optind], "server");
    }
    if (client || server)
        return run_case(argv[optind + 1], port);
    fputs(usage, stderr);
    return 2;
}
