/* What the guest's verbs programs share. */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { perror(#x); exit(1); } } while (0)

enum { PORT = 1, RIGHTS = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

/* The kernel fills the GID table a moment after the device appears, so this waits for it. */
static int gid_index(struct ibv_context *context, const char *text)
{
    union ibv_gid wanted, gid;
    MUST(inet_pton(AF_INET6, text, &wanted) == 1);
    for (int tries = 0; tries < 100; tries++, usleep(100000))
        for (int index = 0; index < 8; index++)
            if (!ibv_query_gid(context, PORT, index, &gid) && !memcmp(&gid, &wanted, sizeof gid))
                return index;
    fprintf(stderr, "the device has no GID %s\n", text);
    exit(1);
}
