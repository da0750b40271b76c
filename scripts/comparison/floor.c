/*
 * The bare floors of scripts/compare: what the machine does with no library and no protocol.
 *
 *   floor TEST SIZE ITERS CPU_A CPU_B     prints the microseconds of one operation
 *
 * line: a cache line handed over, one way.   ring: an 8-byte message through a ring.
 * copy: a memcpy of SIZE bytes.              tcp: SIZE bytes over a loopback socket, one way.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 4096, CREDIT = 256 };

static struct {
    _Alignas(128) _Atomic uint64_t ping;
    _Alignas(128) _Atomic uint64_t pong;
    _Alignas(128) struct {
        _Atomic uint64_t number;
        volatile uint64_t payload;
    } ring[SLOTS];
} *shared;

static size_t size;
static char *source, *target;
static int stream, leader;

static void await(_Atomic uint64_t *word, uint64_t least)
{
    while (atomic_load_explicit(word, memory_order_acquire) < least) {
    }
}

static void publish(_Atomic uint64_t *word, uint64_t value)
{
    atomic_store_explicit(word, value, memory_order_release);
}

static void line(uint64_t first, uint64_t last)
{
    for (uint64_t n = first; n <= last; n++) {
        if (leader) {
            publish(&shared->ping, n);
            await(&shared->pong, n);
        } else {
            await(&shared->ping, n);
            publish(&shared->pong, n);
        }
    }
}

static void ring(uint64_t first, uint64_t last)
{
    for (uint64_t n = first; n <= last; n++) {
        if (leader) {
            if (n % CREDIT == 0 && n + CREDIT > SLOTS)
                await(&shared->pong, n + CREDIT - SLOTS);
            shared->ring[n % SLOTS].payload = n;
            publish(&shared->ring[n % SLOTS].number, n);
        } else {
            await(&shared->ring[n % SLOTS].number, n);
            if (shared->ring[n % SLOTS].payload != n)
                errx(1, "the ring lost a message");
            if (n % CREDIT == 0 || n == last)
                publish(&shared->pong, n);
        }
    }
    await(&shared->pong, last);
}

static void copy(uint64_t first, uint64_t last)
{
    for (uint64_t n = first; leader && n <= last; n++) {
        memcpy(target, source, size);
        __asm__ volatile("" : : "r"(target) : "memory");
    }
}

static void transmit(void)
{
    if (send(stream, source, size, 0) != (ssize_t)size)
        err(1, "send");
}

static void tcp(uint64_t first, uint64_t last)
{
    for (uint64_t n = first; n <= last; n++) {
        if (leader)
            transmit();
        for (size_t got = 0; got < size;) {
            ssize_t count = recv(stream, target + got, size - got, MSG_DONTWAIT);
            if (count > 0)
                got += (size_t)count;
            else if (count == 0 || errno != EAGAIN)
                err(1, "recv");
        }
        if (!leader)
            transmit();
    }
}

static void connect_pair(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *generic = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, generic, length) || listen(listener, 1) || getsockname(listener, generic, &length) ||
        connect(ends[0], generic, length) || (ends[1] = accept(listener, NULL, NULL)) < 0)
        err(1, "cannot connect on loopback");
    for (int end = 0; end < 2; end++)
        if (setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on))
            err(1, "TCP_NODELAY");
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(uint64_t first, uint64_t last);
        int trips;
    } tests[] = {{"line", line, 2}, {"ring", ring, 1}, {"copy", copy, 1}, {"tcp", tcp, 2}, {NULL, NULL, 0}}, *test;
    for (test = tests; argc == 6 && test->name && strcmp(test->name, argv[1]);)
        test++;
    if (argc != 6 || !test->name)
        errx(2, "usage: floor line|ring|copy|tcp SIZE ITERS CPU_A CPU_B");
    size = strtoull(argv[2], NULL, 10);
    uint64_t iters = strtoull(argv[3], NULL, 10), warmup = iters / 10 + 1;

    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    source = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    target = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (shared == MAP_FAILED || source == MAP_FAILED || target == MAP_FAILED)
        err(1, "mmap");
    int ends[2] = {-1, -1}, status;
    if (test->run == tcp)
        connect_pair(ends);

    pid_t parent = getpid(), child = fork();
    if (child < 0)
        err(1, "fork");
    leader = child > 0;
    if (!leader && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent))
        return 1;
    stream = ends[leader];
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[leader ? 4 : 5]), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus))
        err(1, "sched_setaffinity");

    test->run(1, warmup);
    double start = now();
    test->run(warmup + 1, warmup + iters);
    if (!leader)
        return 0;
    printf("%.6f\n", (now() - start) / (double)iters / test->trips);
    return wait(&status) != child || status != 0;
}
