/* Preloaded, it answers SO_PEERCRED as gVisor did before November 2025: with the caller's own process and user. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int getsockopt(int socket, int level, int name, void *value, socklen_t *len)
{
    int result = syscall(SYS_getsockopt, socket, level, name, value, len);
    if (result == 0 && level == SOL_SOCKET && name == SO_PEERCRED)
        *(struct ucred *)value = (struct ucred){getpid(), geteuid(), getegid()};
    return result;
}
