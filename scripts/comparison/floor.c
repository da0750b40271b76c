/*
 * The bare floors of scripts/compare: what the machine does with no library and no protocol.
 *
 *   floor TEST SIZE ITERS CPU_A CPU_B [CONNECTIONS WINDOW]     prints the microseconds of one operation
 *
 * line: a cache line handed over, one way.   ring: an 8-byte message through a ring.
 * copy: a memcpy of SIZE bytes.              tcp: SIZE bytes over a loopback socket, one way.
 * streams: a message of SIZE bytes over one of CONNECTIONS sockets, with WINDOW messages in flight on each.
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
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 4096, CREDIT = 256, EVENTS = 256 };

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
static int leader, epoll;
static uint64_t connection_count = 1, window = 1;
static struct connection {
    int socket;
    uint64_t bytes_in_flight;
} *connections;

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

static void transmit(int socket, const void *data, size_t length)
{
    if (send(socket, data, length, 0) != (ssize_t)length)
        err(1, "send");
}

static void tcp(uint64_t first, uint64_t last)
{
    int stream = connections[0].socket;
    for (uint64_t n = first; n <= last; n++) {
        if (leader)
            transmit(stream, source, size);
        for (size_t got = 0; got < size;) {
            ssize_t count = recv(stream, target + got, size - got, MSG_DONTWAIT);
            if (count > 0)
                got += (size_t)count;
            else if (count == 0 || errno != EAGAIN)
                err(1, "recv");
        }
        if (!leader)
            transmit(stream, source, size);
    }
}

/* Writes half a window in each call, while the window has room. */
static void fill_window(struct connection *connection, uint64_t *unsent_bytes)
{
    uint64_t batch = (window + 1) / 2 * size;
    while (*unsent_bytes && connection->bytes_in_flight + batch <= window * size) {
        uint64_t length = batch < *unsent_bytes ? batch : *unsent_bytes;
        transmit(connection->socket, source, length);
        connection->bytes_in_flight += length;
        *unsent_bytes -= length;
    }
}

/* The receiver answers each read with its length in 8 bytes. Both sides sum the words that they read. */
static void streams(uint64_t first, uint64_t last)
{
    uint64_t unsent_bytes = (last - first + 1) * size, unfinished_bytes = unsent_bytes;
    for (uint64_t n = 0; leader && n < connection_count; n++)
        fill_window(&connections[n], &unsent_bytes);
    while (unfinished_bytes) {
        struct epoll_event events[EVENTS];
        int ready = epoll_wait(epoll, events, EVENTS, 0);
        for (int n = 0; n < ready; n++) {
            struct connection *connection = events[n].data.ptr;
            ssize_t count = recv(connection->socket, target, window * size, MSG_DONTWAIT);
            if (count <= 0)
                err(1, "recv");
            uint64_t length = (uint64_t)count, sum = 0;
            for (uint64_t word = 0; word < length / 8; word++)
                sum += ((uint64_t *)target)[word];
            __asm__ volatile("" : : "r"(sum));
            if (leader) {
                if (length % 8)
                    errx(1, "an answer came in pieces");
                connection->bytes_in_flight -= sum;
                unfinished_bytes -= sum;
                fill_window(connection, &unsent_bytes);
            } else {
                transmit(connection->socket, &length, sizeof length);
                unfinished_bytes -= length;
            }
        }
    }
    /* The receiver's sockets must stay open until the sender has read every answer. */
    if (leader)
        publish(&shared->ping, last);
    await(&shared->ping, last);
}

static int listen_on_loopback(struct sockaddr_in *address)
{
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *generic = (struct sockaddr *)address;
    socklen_t length = sizeof *address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, generic, length) || listen(listener, SOMAXCONN) || getsockname(listener, generic, &length))
        err(1, "cannot listen on loopback");
    return listener;
}

/* The leader connects, and the other process accepts. */
static void open_connections(int listener, const struct sockaddr_in *address)
{
    if (!(connections = calloc(connection_count, sizeof *connections)))
        err(1, "calloc");
    for (uint64_t n = 0; n < connection_count; n++) {
        int on = 1, end = leader ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
        if (end < 0 || (leader && connect(end, (const struct sockaddr *)address, sizeof *address)))
            err(1, "cannot connect on loopback");
        if (setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on))
            err(1, "TCP_NODELAY");
        connections[n].socket = end;
    }
}

static void watch_connections(void)
{
    epoll = epoll_create1(0);
    for (uint64_t n = 0; n < connection_count; n++) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = &connections[n]};
        if (epoll_ctl(epoll, EPOLL_CTL_ADD, connections[n].socket, &event))
            err(1, "epoll_ctl");
    }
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
    } tests[] = {{"line", line, 2}, {"ring", ring, 1}, {"copy", copy, 1},
                 {"tcp", tcp, 2}, {"streams", streams, 1}, {NULL, NULL, 0}}, *test;
    for (test = tests; argc >= 6 && test->name && strcmp(test->name, argv[1]);)
        test++;
    if (argc != (test->run == streams ? 8 : 6) || !test->name)
        errx(2, "usage: floor line|ring|copy|tcp|streams SIZE ITERS CPU_A CPU_B, and for streams CONNECTIONS WINDOW");
    size = strtoull(argv[2], NULL, 10);
    if (test->run == streams) {
        connection_count = strtoull(argv[6], NULL, 10);
        window = strtoull(argv[7], NULL, 10);
        if (!connection_count || !window || !size || size % 8)
            errx(2, "streams needs CONNECTIONS and WINDOW above 0, and a SIZE that is a multiple of 8");
    }
    uint64_t iters = strtoull(argv[3], NULL, 10), warmup = iters / 10 + 1;

    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    source = mmap(NULL, window * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    target = mmap(NULL, window * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (shared == MAP_FAILED || source == MAP_FAILED || target == MAP_FAILED)
        err(1, "mmap");
    struct sockaddr_in address;
    int listener = test->run == tcp || test->run == streams ? listen_on_loopback(&address) : -1, status;

    pid_t parent = getpid(), child = fork();
    if (child < 0)
        err(1, "fork");
    leader = child > 0;
    if (!leader && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent))
        return 1;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[leader ? 4 : 5]), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus))
        err(1, "sched_setaffinity");
    if (listener >= 0)
        open_connections(listener, &address);
    if (test->run == streams)
        watch_connections();

    test->run(1, warmup);
    double start = now();
    test->run(warmup + 1, warmup + iters);
    if (!leader)
        return 0;
    printf("%.6f\n", (now() - start) / (double)iters / test->trips);
    return wait(&status) != child || status != 0;
}
