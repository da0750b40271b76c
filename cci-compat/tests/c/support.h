/* What the test programs share. Each runs as `PROGRAM TRANSPORT [CASE]`, with loopback devices in CCI_CONFIG. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <cci.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PATIENCE 40.0
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CONTEXT(number) ((void *)(uintptr_t)(number))
#define BOTH (CCI_FLAG_READ | CCI_FLAG_WRITE)

#define CHECK(condition) check_that(!!(condition), #condition, __FILE__, __LINE__)
#define GIVES(status, call) check_status(status, call, #call, __FILE__, __LINE__)
#define OK(call) GIVES(CCI_SUCCESS, call)
/* Repeats the statement that follows, and fails if that takes too long. */
#define UNTIL(condition) \
    for (double began = now(); !(condition); check_that(now() - began < PATIENCE, #condition, __FILE__, __LINE__))
#define CASE(function) {#function, function}

struct test_case {
    const char *name;
    void (*run)(void);
};

static const char *program, *transport;

static inline void check_that(int holds, const char *text, const char *file, int line)
{
    if (!holds) {
        fprintf(stderr, "%s:%d: not true: %s\n", file, line, text);
        _exit(1);
    }
}

static inline void check_status(int wanted, int got, const char *text, const char *file, int line)
{
    if (wanted != got) {
        fprintf(stderr, "%s:%d: %s is %s, not %s\n", file, line, text, cci_strerror(NULL, (cci_status_t)got),
                cci_strerror(NULL, (cci_status_t)wanted));
        _exit(1);
    }
}

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static inline void init(void)
{
    uint32_t caps;
    OK(cci_init(CCI_ABI_VERSION, 0, &caps));
}

static inline cci_device_t *find_device(void)
{
    cci_device_t *const *device;
    OK(cci_get_devices(&device));
    while (*device && strcmp((*device)->transport, transport))
        device++;
    CHECK(*device);
    return *device;
}

static inline cci_endpoint_t *open_endpoint(void)
{
    cci_endpoint_t *endpoint;
    OK(cci_create_endpoint(find_device(), 0, &endpoint, NULL));
    return endpoint;
}

/* Valid until the next call. */
static inline const char *uri_of(cci_endpoint_t *endpoint)
{
    static char copy[256];
    char *uri;
    OK(cci_get_opt(endpoint, CCI_OPT_ENDPT_URI, &uri));
    snprintf(copy, sizeof copy, "%s", uri);
    free(uri);
    return copy;
}

static inline uint32_t get_number(cci_opt_handle_t *handle, cci_opt_name_t name)
{
    uint32_t value;
    OK(cci_get_opt(handle, name, &value));
    return value;
}

static inline void set_number(cci_opt_handle_t *handle, cci_opt_name_t name, uint32_t value)
{
    OK(cci_set_opt(handle, name, &value));
}

static inline cci_event_t *next_event(cci_endpoint_t *endpoint)
{
    cci_event_t *event;
    int status;
    UNTIL((status = cci_get_event(endpoint, &event)) != CCI_EAGAIN) usleep(50);
    OK(status);
    return event;
}

static inline cci_event_t *expect(cci_endpoint_t *endpoint, cci_event_type_t type)
{
    cci_event_t *event = next_event(endpoint);
    if (event->type != type)
        fprintf(stderr, "got %s, not %s\n", cci_event_type_str(event->type), cci_event_type_str(type));
    CHECK(event->type == type);
    return event;
}

static inline void expect_send(cci_endpoint_t *endpoint, int status, uintptr_t context)
{
    cci_event_t *event = expect(endpoint, CCI_EVENT_SEND);
    GIVES(status, event->send.status);
    CHECK(event->send.context == CONTEXT(context));
    OK(cci_return_event(event));
}

static inline void expect_message(cci_endpoint_t *endpoint, const void *data, size_t len)
{
    cci_event_t *event = expect(endpoint, CCI_EVENT_RECV);
    CHECK(event->recv.len == len && !memcmp(event->recv.ptr, data, len));
    OK(cci_return_event(event));
}

static inline void expect_nothing(cci_endpoint_t *endpoint)
{
    cci_event_t *event;
    GIVES(CCI_EAGAIN, cci_get_event(endpoint, &event));
}

/* Waits for a connect or an accept to succeed. */
static inline cci_connection_t *opened(cci_endpoint_t *endpoint, cci_event_type_t type)
{
    cci_event_t *event = expect(endpoint, type);
    OK(event->connect.status);
    cci_connection_t *connection = event->connect.connection;
    CHECK(connection->endpoint == endpoint && connection->context == event->connect.context);
    OK(cci_return_event(event));
    return connection;
}

static inline cci_connection_t *accept_next(cci_endpoint_t *endpoint)
{
    cci_event_t *request = expect(endpoint, CCI_EVENT_CONNECT_REQUEST);
    OK(cci_accept(request, CONTEXT(2)));
    OK(cci_return_event(request));
    return opened(endpoint, CCI_EVENT_ACCEPT);
}

/* `out` is the client's end of the connection, and `in` is the server's. */
struct pair {
    cci_endpoint_t *client, *server;
    cci_connection_t *out, *in;
};

static inline void join(struct pair *pair, cci_conn_attribute_t attribute)
{
    OK(cci_connect(pair->client, uri_of(pair->server), NULL, 0, attribute, CONTEXT(1), 0, NULL));
    pair->in = accept_next(pair->server);
    pair->out = opened(pair->client, CCI_EVENT_CONNECT);
}

static inline struct pair open_pair(cci_conn_attribute_t attribute)
{
    struct pair pair = {open_endpoint(), open_endpoint(), NULL, NULL};
    join(&pair, attribute);
    return pair;
}

static inline cci_rma_handle_t *expose(cci_endpoint_t *endpoint, void *start, uint64_t len, int flags)
{
    cci_rma_handle_t *handle;
    OK(cci_rma_register(endpoint, start, len, flags, &handle));
    return handle;
}

/* Runs each case between a cci_init and a cci_finalize, which must free whatever the case leaves. */
static inline int run_cases(int argc, char **argv, const struct test_case *cases, size_t count)
{
    CHECK(argc >= 2);
    program = argv[0];
    transport = argv[1];
    size_t passed = 0;
    for (size_t i = 0; i < count; i++) {
        if (argc > 2 && strcmp(argv[2], cases[i].name))
            continue;
        fprintf(stderr, "%s\n", cases[i].name);
        double began = now();
        alarm(2 * (unsigned)PATIENCE);
        init();
        cases[i].run();
        OK(cci_finalize());
        fprintf(stderr, "  passed in %.2f s\n", now() - began);
        passed++;
    }
    CHECK(passed);
    return 0;
}
