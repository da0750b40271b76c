/*
 * Measures whichever libcci the loader finds, on this host alone.
 *
 *   cc -O2 -Icci-compat/include cci-compat/bench/perf.c -Ltarget/release -lcci -o perf
 *   perf server TRANSPORT                         prints its URI, serves one client, and exits
 *   perf client TRANSPORT URI TEST SIZE ITERS     prints one line of JSON
 *
 * TEST is send-lat, send-rate, write-bw or read-bw. latency_us is half a round trip for send-lat, and the time
 * per operation otherwise. Every Send event is taken, and the receiver copies every message out.
 */
#define _POSIX_C_SOURCE 200809L
#include <cci.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SEND_LAT, SEND_RATE, WRITE_BW, READ_BW, TESTS };
static const char *const test_names[TESTS] = {"send-lat", "send-rate", "write-bw", "read-bw"};

/* The most unfinished operations, and the seconds without an event after which the peer counts as gone. */
enum { SEND_WINDOW = 1024, RMA_WINDOW = 16, PATIENCE = 60 };

/* The connect payload. */
static struct {
    uint64_t test, size, warmup, iters;
} plan;

static cci_endpoint_t *endpoint;
static cci_connection_t *connection;
static cci_rma_handle_t *local;
static struct cci_rma_handle remote;
static char *buffer, *inbox;
static uint64_t posted, completed, received;

static void fail(const char *what, const char *why)
{
    fprintf(stderr, "perf: %s: %s\n", what, why);
    exit(1);
}

static inline void check(int status, const char *what)
{
    if (status != CCI_SUCCESS)
        fail(what, cci_strerror(NULL, (cci_status_t)status));
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Takes one event, if there is one. */
static inline int step(void)
{
    cci_event_t *event;
    int status = cci_get_event(endpoint, &event);
    if (status == CCI_EAGAIN)
        return 0;
    check(status, "cci_get_event");
    if (event->type == CCI_EVENT_SEND) {
        check(event->send.status, "an operation failed");
        completed++;
    } else if (event->type == CCI_EVENT_RECV) {
        memcpy(inbox, event->recv.ptr, event->recv.len);
        received++;
    } else if (event->type == CCI_EVENT_CONNECT) {
        check(event->connect.status, "cannot connect");
        connection = event->connect.connection;
    } else if (event->type == CCI_EVENT_ACCEPT) {
        check(event->accept.status, "cannot accept");
        connection = event->accept.connection;
    } else if (event->type == CCI_EVENT_CONNECT_REQUEST && !connection && event->request.data_len == sizeof plan) {
        memcpy(&plan, event->request.data_ptr, sizeof plan);
        check(cci_accept(event, NULL), "cci_accept");
    } else {
        fail("unexpected event", cci_event_type_str(event->type));
    }
    check(cci_return_event(event), "cci_return_event");
    return 1;
}

/* Spins for one event, reading the clock only after a long empty run. */
static inline void next(void)
{
    double since = 0;
    for (uint32_t empty = 1; !step(); empty++) {
        if (empty % 65536)
            continue;
        if (since == 0)
            since = now();
        else if (now() - since > PATIENCE)
            fail("giving up", "the peer is silent");
    }
}

static inline void post_send(const void *data, uint64_t len)
{
    int status;
    while ((status = cci_send(connection, data, (uint32_t)len, NULL, 0)) == CCI_ENOBUFS)
        step();
    check(status, "cci_send");
    posted++;
}

static void post_rma(void)
{
    int status, direction = plan.test == WRITE_BW ? CCI_FLAG_WRITE : CCI_FLAG_READ;
    while ((status = cci_rma(connection, NULL, 0, local, 0, &remote, 0, plan.size, NULL, direction)) == CCI_ENOBUFS)
        step();
    check(status, "cci_rma");
    posted++;
}

static inline void await_messages(uint64_t total)
{
    while (received < total)
        next();
}

/* A configuration of its own keeps any implementation on the loopback interface. */
static void open_endpoint(const char *transport)
{
    char path[] = "/tmp/cci-perf-XXXXXX";
    int fd = mkstemp(path);
    const char *address = strcmp(transport, "sm") ? "ip = 127.0.0.1\n" : "";
    if (fd < 0 || dprintf(fd, "[perf]\ntransport = %s\n%s", transport, address) < 0 || close(fd))
        fail("cannot write a configuration", strerror(errno));
    setenv("CCI_CONFIG", path, 1);
    uint32_t caps;
    int status = cci_init(CCI_ABI_VERSION, 0, &caps);
    unlink(path);
    check(status, "cci_init");

    cci_device_t *const *devices;
    check(cci_get_devices(&devices), "cci_get_devices");
    if (!devices[0])
        fail("no device", transport);
    check(cci_create_endpoint(devices[0], 0, &endpoint, NULL), "cci_create_endpoint");
    if (!(inbox = calloc(1, endpoint->device->max_send_size + sizeof remote)))
        fail("cannot allocate", strerror(errno));
}

static void prepare_buffer(void)
{
    void *memory;
    if (posix_memalign(&memory, 4096, plan.size + 1))
        fail("cannot allocate", "out of memory");
    buffer = memset(memory, 0x5a, plan.size + 1);
    if (plan.test >= WRITE_BW)
        check(cci_rma_register(endpoint, buffer, plan.size, CCI_FLAG_READ | CCI_FLAG_WRITE, &local), "register");
}

static void serve(void)
{
    char *uri;
    check(cci_get_opt(endpoint, CCI_OPT_ENDPT_URI, &uri), "cci_get_opt");
    puts(uri);
    fflush(stdout);
    free(uri);
    while (!connection)
        next();
    prepare_buffer();
    post_send(local ? local : &remote, sizeof remote);

    uint64_t total = plan.test >= WRITE_BW ? 0 : plan.warmup + plan.iters;
    for (uint64_t count = 1; count <= total; count++) {
        await_messages(count);
        if (plan.test == SEND_LAT)
            post_send(buffer, plan.size);
        else if (count == plan.warmup || count == total)
            post_send(buffer, 1);
    }
    await_messages(total + 1);
}

/* Returns once all `count` operations have completed, and the server has taken every message. */
static void run(uint64_t count)
{
    uint64_t before = received, window = plan.test == SEND_RATE ? SEND_WINDOW : RMA_WINDOW;
    for (uint64_t i = 1; i <= count; i++) {
        if (plan.test >= WRITE_BW)
            post_rma();
        else
            post_send(buffer, plan.size);
        if (plan.test == SEND_LAT)
            await_messages(before + i);
        else if (posted - completed >= window)
            while (posted - completed > window / 2)
                next();
    }
    if (plan.test == SEND_RATE)
        await_messages(before + 1);
    while (completed < posted)
        next();
}

static void measure(const char *uri)
{
    struct timeval timeout = {10, 0};
    check(cci_connect(endpoint, uri, &plan, sizeof plan, CCI_CONN_ATTR_RO, NULL, 0, &timeout), "cci_connect");
    await_messages(1);
    memcpy(&remote, inbox, sizeof remote);
    if (plan.test < WRITE_BW && plan.size > connection->max_send_size)
        fail("SIZE", "over the connection's max_send_size");
    prepare_buffer();

    run(plan.warmup);
    double start = now();
    run(plan.iters);
    double each = (now() - start) / (double)plan.iters / (plan.test == SEND_LAT ? 2 : 1);
    printf("{\"test\":\"%s\",\"size\":%llu,\"latency_us\":%.4f,\"messages_per_s\":%.1f,\"bytes_per_s\":%.1f}\n",
           test_names[plan.test], (unsigned long long)plan.size, each * 1e6, 1 / each, (double)plan.size / each);
    fflush(stdout);

    /* The last message stops the server, which may leave without acknowledging it. */
    post_send(buffer, 1);
    cci_event_t *event;
    for (start = now(); now() - start < 1;)
        if (cci_get_event(endpoint, &event) == CCI_SUCCESS) {
            cci_return_event(event);
            break;
        }
}

static uint64_t number(const char *text, uint64_t least, uint64_t most)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        fail("not a usable number", text);
    return value;
}

int main(int argc, char **argv)
{
    if (argc == 3 && !strcmp(argv[1], "server")) {
        open_endpoint(argv[2]);
        serve();
    } else if (argc == 7 && !strcmp(argv[1], "client")) {
        while (strcmp(argv[4], test_names[plan.test]))
            if (++plan.test == TESTS)
                fail("unknown test", argv[4]);
        plan.size = number(argv[5], plan.test >= WRITE_BW, UINT64_C(1) << 40);
        plan.iters = number(argv[6], 1, UINT64_C(1) << 40);
        plan.warmup = plan.iters / 10 + 1;
        open_endpoint(argv[2]);
        measure(argv[3]);
    } else {
        fail("usage", "perf server TRANSPORT | perf client TRANSPORT URI send-lat|send-rate|write-bw|read-bw SIZE ITERS");
    }
    if (local)
        check(cci_rma_deregister(endpoint, local), "cci_rma_deregister");
    check(cci_destroy_endpoint(endpoint), "cci_destroy_endpoint");
    check(cci_finalize(), "cci_finalize");
    free(buffer);
    free(inbox);
    return 0;
}
