/* Every function, flag and option, and the status of each mistake. It is both C and C++. */
#include "support.h"

static void init_is_counted_and_may_follow_finalize(void)
{
    uint32_t caps = 7;
    cci_device_t *const *devices;
    cci_endpoint_t *endpoint;
    GIVES(CCI_EINVAL, cci_init(CCI_ABI_VERSION + 1, 0, &caps));
    OK(cci_init(CCI_ABI_VERSION, 0, &caps));
    CHECK(caps == 0);
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    OK(cci_finalize());
    OK(cci_send(pair.out, "x", 1, NULL, CCI_FLAG_BLOCKING));
    OK(cci_finalize());
    GIVES(CCI_ERROR, cci_finalize());
    GIVES(CCI_ENODEV, cci_get_devices(&devices));
    GIVES(CCI_ENODEV, cci_create_endpoint(NULL, 0, &endpoint, NULL));
    init();
    open_pair(CCI_CONN_ATTR_RO);
}

static void a_device_describes_its_section(void)
{
    cci_device_t *device = find_device();
    char pair[32];
    snprintf(pair, sizeof pair, "transport=%s", transport);
    CHECK(!strcmp(device->name, "under test") && device->up == 1 && device->info[0]);
    CHECK(!strcmp(device->conf_argv[0], pair) && !strcmp(device->conf_argv[1], "colour=Blue"));
    CHECK(device->max_send_size >= 1024 && device->pci.domain == UINT32_MAX && device->pci.func == UINT32_MAX);
    CHECK(open_endpoint()->device == device);
}

static void a_needed_null_is_invalid(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    static char memory[8];
    cci_rma_handle_t *handle = expose(pair.client, memory, 8, BOTH), *other;
    cci_endpoint_t *endpoint;
    cci_event_t *event;
    uint32_t value = 1;
    struct iovec part = {NULL, 1};
    const char *uri = uri_of(pair.server);
    const int statuses[] = {
        cci_init(CCI_ABI_VERSION, 0, NULL),
        cci_get_devices(NULL),
        cci_create_endpoint(find_device(), 0, NULL, NULL),
        cci_create_endpoint_at(NULL, "0", 0, &endpoint, NULL),
        cci_create_endpoint_at(find_device(), NULL, 0, &endpoint, NULL),
        cci_create_endpoint_at(find_device(), "0", 0, NULL, NULL),
        cci_destroy_endpoint(NULL),
        cci_connect(NULL, uri, NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, NULL),
        cci_connect(pair.client, NULL, NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, NULL),
        cci_connect(pair.client, uri, NULL, 1, CCI_CONN_ATTR_RO, NULL, 0, NULL),
        cci_accept(NULL, NULL),
        cci_reject(NULL),
        cci_disconnect(NULL),
        cci_get_event(NULL, &event),
        cci_get_event(pair.client, NULL),
        cci_return_event(NULL),
        cci_arm_os_handle(NULL, 0),
        cci_send(NULL, "x", 1, NULL, 0),
        cci_send(pair.out, NULL, 1, NULL, 0),
        cci_sendv(NULL, &part, 0, NULL, 0),
        cci_sendv(pair.out, NULL, 1, NULL, 0),
        cci_sendv(pair.out, &part, 1, NULL, 0),
        cci_rma_register(NULL, memory, 8, 0, &other),
        cci_rma_register(pair.client, NULL, 8, 0, &other),
        cci_rma_register(pair.client, memory, 8, 0, NULL),
        cci_rma_deregister(NULL, handle),
        cci_rma_deregister(pair.client, NULL),
        cci_rma(NULL, NULL, 0, handle, 0, handle, 0, 1, NULL, CCI_FLAG_READ),
        cci_rma(pair.out, NULL, 1, handle, 0, handle, 0, 1, NULL, CCI_FLAG_READ),
        cci_rma(pair.out, NULL, 0, NULL, 0, handle, 0, 1, NULL, CCI_FLAG_READ),
        cci_rma(pair.out, NULL, 0, handle, 0, NULL, 0, 1, NULL, CCI_FLAG_READ),
    };
    for (size_t i = 0; i < COUNT(statuses); i++)
        check_status(CCI_EINVAL, statuses[i], "the call with that index", "statuses", (int)i);
    for (int name = 0; name <= CCI_OPT_CONN_KEEPALIVE_TIMEOUT; name++) {
        cci_opt_handle_t *owner = name < CCI_OPT_CONN_SEND_TIMEOUT ? (const void *)pair.client : pair.out;
        GIVES(CCI_EINVAL, cci_set_opt(NULL, (cci_opt_name_t)name, &value));
        GIVES(CCI_EINVAL, cci_get_opt(NULL, (cci_opt_name_t)name, &value));
        GIVES(CCI_EINVAL, cci_set_opt(owner, (cci_opt_name_t)name, NULL));
        GIVES(CCI_EINVAL, cci_get_opt(owner, (cci_opt_name_t)name, NULL));
    }
    expect_nothing(pair.client);
}

static void a_request_carries_its_payload_and_is_answered_once(void)
{
    cci_endpoint_t *client = open_endpoint(), *server = open_endpoint();
    const char *uri = uri_of(server);
    char payload[CCI_CONN_REQ_LEN + 1];
    struct timeval negative = {-1, 0};
    memset(payload, 'p', sizeof payload);
    GIVES(CCI_EINVAL, cci_connect(client, uri, payload, sizeof payload, CCI_CONN_ATTR_RO, NULL, 0, NULL));
    GIVES(CCI_EINVAL, cci_connect(client, "nonsense", NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, NULL));
    GIVES(CCI_EINVAL, cci_connect(client, uri, NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, &negative));
    GIVES(CCI_ERR_NOT_IMPLEMENTED, cci_connect(client, uri, NULL, 0, CCI_CONN_ATTR_UU_MC_TX, NULL, 0, NULL));
    GIVES(CCI_ERR_NOT_IMPLEMENTED, cci_connect(client, uri, NULL, 0, CCI_CONN_ATTR_UU_MC_RX, NULL, 0, NULL));

    OK(cci_connect(client, uri, payload, CCI_CONN_REQ_LEN, CCI_CONN_ATTR_RU, CONTEXT(5), 0, NULL));
    cci_event_t *event = expect(server, CCI_EVENT_CONNECT_REQUEST);
    OK(cci_accept(event, CONTEXT(6)));
    GIVES(CCI_EINVAL, cci_accept(event, NULL));
    GIVES(CCI_EINVAL, cci_reject(event));
    CHECK(event->request.attribute == CCI_CONN_ATTR_RU && event->request.data_len == CCI_CONN_REQ_LEN);
    CHECK(!memcmp(event->request.data_ptr, payload, CCI_CONN_REQ_LEN));
    OK(cci_return_event(event));
    GIVES(CCI_EINVAL, cci_return_event(event));
    cci_connection_t *in = opened(server, CCI_EVENT_ACCEPT), *out = opened(client, CCI_EVENT_CONNECT);
    CHECK(in->context == CONTEXT(6) && out->context == CONTEXT(5));
    CHECK(in->attribute == CCI_CONN_ATTR_RU && out->attribute == CCI_CONN_ATTR_RU);
}

static void expect_failed_connect(cci_endpoint_t *client, int status)
{
    cci_event_t *event = expect(client, CCI_EVENT_CONNECT);
    GIVES(status, event->connect.status);
    CHECK(event->connect.context == CONTEXT(9) && !event->connect.connection);
    GIVES(CCI_EINVAL, cci_accept(event, NULL));
    OK(cci_return_event(event));
}

static void a_failed_connect_says_why(void)
{
    cci_endpoint_t *client = open_endpoint(), *server = open_endpoint();
    const char *uri = uri_of(server);
    for (int answered = 0; answered < 2; answered++) {
        OK(cci_connect(client, uri, NULL, 0, CCI_CONN_ATTR_RO, CONTEXT(9), 0, NULL));
        cci_event_t *request = expect(server, CCI_EVENT_CONNECT_REQUEST);
        if (answered)
            OK(cci_reject(request));
        OK(cci_return_event(request));
        expect_failed_connect(client, CCI_ECONNREFUSED);
    }
    struct timeval brief = {0, 100000};
    double began = now();
    OK(cci_connect(client, uri, NULL, 0, CCI_CONN_ATTR_RO, CONTEXT(9), 0, &brief));
    expect_failed_connect(client, CCI_ETIMEDOUT);
    CHECK(now() - began > 0.09);

    OK(cci_destroy_endpoint(server));
    GIVES(CCI_EINVAL, cci_destroy_endpoint(server));
    OK(cci_connect(client, uri, NULL, 0, CCI_CONN_ATTR_RO, CONTEXT(9), 0, NULL));
    expect_failed_connect(client, CCI_ETIMEDOUT);
}

static void each_send_flag_chooses_the_completion(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    const int flags[] = {CCI_FLAG_SILENT, CCI_FLAG_BLOCKING, CCI_FLAG_NO_COPY | CCI_FLAG_SILENT, CCI_FLAG_NO_COPY, 0};
    char letters[] = "abcdefghijklmnopqrstuvwxyz";
    struct iovec parts[26];
    for (size_t i = 0; i < COUNT(parts); i++) {
        parts[i].iov_base = &letters[i];
        parts[i].iov_len = 1;
    }
    for (size_t i = 0; i < COUNT(flags); i++) {
        OK(cci_send(pair.out, "one", 3, CONTEXT(i), flags[i]));
        OK(cci_sendv(pair.out, parts, 6 + 5 * (uint32_t)i, CONTEXT(10 + i), flags[i]));
        expect_message(pair.server, "one", 3);
        expect_message(pair.server, letters, 6 + 5 * i);
    }
    cci_event_t *event = expect(pair.client, CCI_EVENT_SEND);
    CHECK(event->send.connection == pair.out && event->send.context == CONTEXT(3));
    expect_send(pair.client, CCI_SUCCESS, 13);
    expect_send(pair.client, CCI_SUCCESS, 4);
    expect_send(pair.client, CCI_SUCCESS, 14);
    expect_nothing(pair.client);

    uint32_t limit = pair.out->max_send_size;
    char *large = (char *)calloc(1, limit + 1);
    parts[0].iov_base = large;
    parts[0].iov_len = limit;
    GIVES(CCI_EMSGSIZE, cci_send(pair.out, large, limit + 1, NULL, 0));
    GIVES(CCI_EMSGSIZE, cci_sendv(pair.out, parts, 2, NULL, 0));
    free(large);
}

static void options_read_back_and_reach_the_right_connections(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    cci_connection_t *old = pair.out;
    CHECK(get_number(old, CCI_OPT_CONN_SEND_TIMEOUT) == 30000000 && !get_number(old, CCI_OPT_CONN_KEEPALIVE_TIMEOUT));
    for (int name = 0; name <= CCI_OPT_ENDPT_KEEPALIVE_TIMEOUT; name++) {
        uint32_t value = name % 3 ? 100 + name : 90000000 + name;
        set_number(pair.client, (cci_opt_name_t)name, value);
        CHECK(get_number(pair.client, (cci_opt_name_t)name) == value);
    }
    join(&pair, CCI_CONN_ATTR_RO);
    CHECK(get_number(old, CCI_OPT_CONN_SEND_TIMEOUT) == 30000000);
    CHECK(get_number(old, CCI_OPT_CONN_KEEPALIVE_TIMEOUT) == 90000003);
    CHECK(get_number(pair.out, CCI_OPT_CONN_SEND_TIMEOUT) == 90000000);
    CHECK(get_number(pair.out, CCI_OPT_CONN_KEEPALIVE_TIMEOUT) == 90000003);

    int status, taken = 0;
    while ((status = cci_send(pair.out, "x", 1, NULL, 0)) == CCI_SUCCESS)
        CHECK(++taken <= 102);
    GIVES(CCI_ENOBUFS, status);
    CHECK(taken >= 50);

    cci_alignment_t alignment, none;
    memset(&alignment, 1, sizeof alignment);
    memset(&none, 0, sizeof none);
    OK(cci_get_opt(pair.client, CCI_OPT_ENDPT_RMA_ALIGN, &alignment));
    CHECK(!memcmp(&alignment, &none, sizeof none));
    GIVES(CCI_EINVAL, cci_set_opt(pair.client, CCI_OPT_ENDPT_RMA_ALIGN, &alignment));
    GIVES(CCI_EINVAL, cci_set_opt(pair.client, CCI_OPT_ENDPT_URI, "sm://x"));
    GIVES(CCI_EINVAL, cci_set_opt(pair.client, CCI_OPT_ENDPT_SEND_BUF_COUNT, &none));
    GIVES(CCI_EINVAL, cci_get_opt(pair.client, CCI_OPT_CONN_SEND_TIMEOUT, &none));
    GIVES(CCI_EINVAL, cci_get_opt(pair.out, CCI_OPT_ENDPT_SEND_TIMEOUT, &none));
}

static void the_descriptor_is_readable_while_an_event_waits(void)
{
    struct pair pair = {open_endpoint(), NULL, NULL, NULL};
    struct pollfd ready = {-1, POLLIN, 0};
    cci_event_t *event;
    OK(cci_create_endpoint(find_device(), 0, &pair.server, &ready.fd));
    join(&pair, CCI_CONN_ATTR_RO);
    OK(cci_arm_os_handle(pair.server, 0));
    for (int i = 0; i < 3; i++)
        OK(cci_send(pair.out, "x", 1, NULL, CCI_FLAG_BLOCKING));
    for (int i = 0; i < 3; i++) {
        CHECK(poll(&ready, 1, (int)PATIENCE * 1000) == 1);
        expect_message(pair.server, "x", 1);
    }
    UNTIL(poll(&ready, 1, 20) == 0) GIVES(CCI_EAGAIN, cci_get_event(pair.server, &event));
}

static void rma_moves_bytes_both_ways(void)
{
    enum { SIZE = 300000 };
    static unsigned char ours[SIZE], theirs[SIZE], back[SIZE];
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    for (size_t i = 0; i < SIZE; i++)
        ours[i] = (unsigned char)(i % 251 + 1);
    cci_rma_handle_t *source = expose(pair.client, ours, SIZE, 0), *target = expose(pair.client, back, SIZE, 0);
    cci_rma_handle_t *remote = expose(pair.server, theirs, SIZE, BOTH);
    OK(cci_rma(pair.out, "done", 4, source, 3, remote, 5, SIZE - 9, CONTEXT(1), CCI_FLAG_WRITE | CCI_FLAG_SILENT));
    OK(cci_rma(pair.out, NULL, 0, target, 0, remote, 0, SIZE, CONTEXT(2), CCI_FLAG_READ | CCI_FLAG_FENCE));
    expect_message(pair.server, "done", 4);
    CHECK(!memcmp(theirs + 5, ours + 3, SIZE - 9) && !theirs[4] && !theirs[SIZE - 4]);
    expect_send(pair.client, CCI_SUCCESS, 2);
    CHECK(!memcmp(back, theirs, SIZE));
    OK(cci_rma(pair.out, NULL, 0, source, 0, remote, 0, 1, NULL, CCI_FLAG_WRITE | CCI_FLAG_BLOCKING));
    CHECK(theirs[0] == 1);
    expect_nothing(pair.client);
}

static void a_wrong_rma_fails_and_changes_nothing(void)
{
    static char ours[64] = "ours", theirs[64];
    struct pair pair = open_pair(CCI_CONN_ATTR_RO), unreliable = pair;
    join(&unreliable, CCI_CONN_ATTR_UU);
    cci_rma_handle_t *local = expose(pair.client, ours, 64, 0), *remote = expose(pair.server, theirs, 64, BOTH), *none;
    struct cci_rma_handle stale = *expose(pair.server, theirs, 64, BOTH), junk = {{0, 0, 0, 0}};
    const int write = CCI_FLAG_WRITE | CCI_FLAG_BLOCKING;
    OK(cci_rma_deregister(pair.server, &stale));
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma_deregister(pair.server, &stale));
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma_deregister(pair.server, local));
    GIVES(CCI_EINVAL, cci_rma_register(pair.client, ours, 0, BOTH, &none));
    GIVES(CCI_EINVAL, cci_rma(pair.out, NULL, 0, local, 0, remote, 0, 0, NULL, write));
    GIVES(CCI_EINVAL, cci_rma(pair.out, NULL, 0, local, 0, remote, 0, 8, NULL, 0));
    GIVES(CCI_EINVAL, cci_rma(pair.out, NULL, 0, local, 0, remote, 0, 8, NULL, BOTH));
    GIVES(CCI_EINVAL, cci_rma(pair.out, NULL, 0, local, 60, remote, 0, 8, NULL, write));
    GIVES(CCI_EINVAL, cci_rma(unreliable.out, NULL, 0, local, 0, remote, 0, 8, NULL, write));
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma(pair.out, "m", 1, remote, 0, remote, 0, 8, NULL, write));
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma(pair.out, "m", 1, local, 0, &junk, 0, 8, NULL, write));
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma(pair.out, "m", 1, local, 0, remote, 60, 8, NULL, write));
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma(pair.out, "m", 1, local, 0, remote, UINT64_MAX, 8, NULL, write));
    OK(cci_rma(pair.out, "m", 1, local, 0, &stale, 0, 8, CONTEXT(1), CCI_FLAG_WRITE | CCI_FLAG_SILENT));
    OK(cci_rma(pair.out, "m", 1, local, 0, remote, 0, 8, CONTEXT(2), CCI_FLAG_WRITE | CCI_FLAG_FENCE));
    expect_send(pair.client, CCI_ERR_RMA_HANDLE, 1);
    expect_send(pair.client, CCI_ERR_RMA_OP, 2);
    OK(cci_send(pair.out, "alive", 5, NULL, 0));
    expect_message(pair.server, "alive", 5);
    CHECK(!theirs[0] && !theirs[60]);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(init_is_counted_and_may_follow_finalize),
        CASE(a_device_describes_its_section),
        CASE(a_needed_null_is_invalid),
        CASE(a_request_carries_its_payload_and_is_answered_once),
        CASE(a_failed_connect_says_why),
        CASE(each_send_flag_chooses_the_completion),
        CASE(options_read_back_and_reach_the_right_connections),
        CASE(the_descriptor_is_readable_while_an_event_waits),
        CASE(rma_moves_bytes_both_ways),
        CASE(a_wrong_rma_fails_and_changes_nothing),
    };
    return run_cases(argc, argv, cases, COUNT(cases));
}
