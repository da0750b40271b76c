/* What programs written for the original rely on, beyond its documentation. */
#include "support.h"

static void a_copy_of_a_handle_works_and_arguments_are_read_during_the_call(void)
{
    static char ours[] = "payload", theirs[8];
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    char *bytes = malloc(70), kept[33];
    memcpy(bytes + 1, expose(pair.client, ours, 8, 0), 32);
    memcpy(bytes + 33, expose(pair.server, theirs, 8, CCI_FLAG_WRITE), 32);
    memcpy(bytes + 65, "note", 4);
    memcpy(kept + 1, bytes + 1, 32);
    struct iovec *part = malloc(sizeof *part);
    *part = (struct iovec){bytes + 65, 4};
    OK(cci_rma(pair.out, bytes + 65, 4, (void *)(bytes + 1), 0, (void *)(bytes + 33), 0, 8, NULL, CCI_FLAG_WRITE));
    OK(cci_sendv(pair.out, part, 1, NULL, CCI_FLAG_NO_COPY));
    explicit_bzero(bytes, 70);
    explicit_bzero(part, sizeof *part);
    free(bytes);
    free(part);
    for (int i = 0; i < 2; i++) {
        expect_message(pair.server, "note", 4);
        expect_send(pair.client, CCI_SUCCESS, 0);
    }
    CHECK(!strcmp(theirs, "payload"));
    OK(cci_rma_deregister(pair.client, (void *)(kept + 1)));
}

/* gcc drops the second half of a memcpy into a global of the const type, and the original never read that half. */
static void the_first_half_of_a_remote_handle_is_enough_and_is_still_checked(void)
{
    enum { SIZE = 200000 };
    static char ours[SIZE], theirs[SIZE];
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    cci_rma_handle_t *local = expose(pair.client, memset(ours, 'o', SIZE), SIZE, 0);
    struct cci_rma_handle half = {{0}};
    const int write = CCI_FLAG_WRITE | CCI_FLAG_BLOCKING;
    memcpy(&half, expose(pair.server, theirs, SIZE, CCI_FLAG_WRITE), 16);
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma(pair.out, NULL, 0, local, 0, &half, 1, SIZE, NULL, write));
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma(pair.out, NULL, 0, local, 0, &half, 0, SIZE, NULL, write ^ BOTH));
    half.stuff[1] ^= 1;
    GIVES(CCI_ERR_RMA_HANDLE, cci_rma(pair.out, NULL, 0, local, 0, &half, 0, SIZE, NULL, write));
    half.stuff[1] ^= 1;
    CHECK(!memchr(theirs, 'o', SIZE));
    OK(cci_rma(pair.out, NULL, 0, local, 0, &half, 0, SIZE, NULL, write));
    CHECK(!memchr(theirs, 0, SIZE));
}

enum { HELD = 3000 };
static cci_event_t *held[HELD];

static void *return_odd_events_backwards(void *unused)
{
    for (int i = HELD - 1; i > 0; i -= 2)
        OK(cci_return_event(held[i]));
    return unused;
}

static void events_are_held_returned_anyhow_or_never(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    set_number(pair.server, CCI_OPT_ENDPT_RECV_BUF_COUNT, 16);
    for (int i = 0; i < HELD; i++)
        OK(cci_send(pair.out, &i, sizeof i, NULL, CCI_FLAG_SILENT));
    for (int i = 0; i < HELD; i++)
        held[i] = expect(pair.server, CCI_EVENT_RECV);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, return_odd_events_backwards, NULL));
    for (int i = 0; i < 100; i++)
        OK(cci_send(pair.out, "later", 5, NULL, CCI_FLAG_SILENT));
    for (int i = 0; i < 100; i++)
        CHECK(!strcmp(expect(pair.server, CCI_EVENT_RECV)->recv.ptr, "later"));
    CHECK(!pthread_join(thread, NULL));

    OK(cci_send(pair.out, "unseen", 6, NULL, CCI_FLAG_BLOCKING));
    OK(cci_disconnect(pair.in));
    expect_nothing(pair.server);
    for (int i = 0; i < HELD; i += 2)
        CHECK(*(const int *)held[i]->recv.ptr == i && held[i]->recv.connection->context == CONTEXT(2));
    GIVES(CCI_ERR_DISCONNECTED, cci_send(held[0]->recv.connection, "x", 1, NULL, 0));
    GIVES(CCI_ERR_DISCONNECTED, cci_disconnect(held[0]->recv.connection));
    OK(cci_return_event(held[0]));
    memset(held, 0, sizeof held);

    OK(cci_connect(pair.client, uri_of(pair.server), NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, NULL));
    expect(pair.server, CCI_EVENT_CONNECT_REQUEST);
    OK(cci_destroy_endpoint(pair.server));
    CHECK(expect(pair.client, CCI_EVENT_CONNECT)->connect.status != CCI_SUCCESS);
}

static void the_devices_size_fits_and_nothing_is_lost_or_reordered(void)
{
    for (int attribute = CCI_CONN_ATTR_RO; attribute <= CCI_CONN_ATTR_UU; attribute++) {
        struct pair pair = open_pair(attribute);
        uint32_t size = find_device()->max_send_size;
        char *large = memset(malloc(size), 'L', size);
        CHECK(pair.out->max_send_size >= size && pair.in->max_send_size >= size);
        OK(cci_send(pair.out, large, size, NULL, CCI_FLAG_SILENT));
        for (int i = 0; i < 4000; i++)
            OK(cci_send(pair.out, &i, sizeof i, CONTEXT(i), 0));
        expect_message(pair.server, large, size);
        for (int i = 0; i < 4000; i++)
            expect_message(pair.server, &i, sizeof i);
        for (int i = 0; i < 4000; i++)
            expect_send(pair.client, CCI_SUCCESS, i);
        free(large);
    }
}

enum { RETRIED = 2000 };

static void *receive_in_order(void *endpoint)
{
    for (int i = 0; i < RETRIED; i++)
        expect_message(endpoint, &i, sizeof i);
    return NULL;
}

static void enobufs_clears_without_polling(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    set_number(pair.client, CCI_OPT_ENDPT_SEND_BUF_COUNT, 64);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, receive_in_order, (void *)pair.server));
    for (int i = 0, status; i < RETRIED; i++) {
        UNTIL((status = cci_send(pair.out, &i, sizeof i, NULL, CCI_FLAG_SILENT)) != CCI_ENOBUFS) usleep(50);
        OK(status);
    }
    CHECK(!pthread_join(thread, NULL));
    expect_nothing(pair.client);
}

enum { POLLERS = 10, CONNECTIONS = 8, EACH = 50 };
static int echoes, stop;
static cci_connection_t *connected[CONNECTIONS];

/* Serves both ends of connections from an endpoint to itself. Accepted ones have a NULL context, and echo. */
static void *poll_and_echo(void *endpoint)
{
    while (!__atomic_load_n(&stop, __ATOMIC_ACQUIRE)) {
        cci_event_t *event;
        if (cci_get_event(endpoint, &event) != CCI_SUCCESS) {
            usleep(500);
            continue;
        }
        if (event->type == CCI_EVENT_CONNECT_REQUEST) {
            OK(cci_accept(event, NULL));
        } else if (event->type == CCI_EVENT_CONNECT) {
            OK(event->connect.status);
            __atomic_store_n((cci_connection_t **)event->connect.context, event->connect.connection, __ATOMIC_RELEASE);
        } else if (event->type == CCI_EVENT_RECV) {
            CHECK(event->recv.connection->endpoint == endpoint && !strcmp(event->recv.ptr, "ping"));
            if (event->recv.connection->context)
                __atomic_add_fetch(&echoes, 1, __ATOMIC_RELAXED);
            else
                OK(cci_send(event->recv.connection, event->recv.ptr, event->recv.len, NULL, CCI_FLAG_SILENT));
        } else {
            CHECK(event->type == CCI_EVENT_ACCEPT && event->accept.status == CCI_SUCCESS);
        }
        OK(cci_return_event(event));
    }
    return NULL;
}

static void blocking_sends_to_itself_work_while_many_threads_poll(void)
{
    cci_endpoint_t *endpoint = open_endpoint();
    pthread_t threads[POLLERS];
    for (int i = 0; i < POLLERS; i++)
        CHECK(!pthread_create(&threads[i], NULL, poll_and_echo, (void *)endpoint));
    for (int i = 0; i < CONNECTIONS; i++) {
        OK(cci_connect(endpoint, uri_of(endpoint), NULL, 0, CCI_CONN_ATTR_RO, &connected[i], 0, NULL));
        UNTIL(__atomic_load_n(&connected[i], __ATOMIC_ACQUIRE)) usleep(50);
        for (int sent = 0; sent < EACH; sent++)
            OK(cci_send(connected[i], "ping", 4, NULL, CCI_FLAG_BLOCKING));
    }
    UNTIL(__atomic_load_n(&echoes, __ATOMIC_RELAXED) == CONNECTIONS * EACH) usleep(50);
    __atomic_store_n(&stop, 1, __ATOMIC_RELEASE);
    for (int i = 0; i < POLLERS; i++)
        CHECK(!pthread_join(threads[i], NULL));
    memset(connected, 0, sizeof connected);
}

static void a_service_is_a_port_two_numbers_or_other_text(void)
{
    struct pair pair = {open_endpoint(), NULL, NULL, NULL};
    cci_endpoint_t *first, *second;
    char service[32], wanted[256], host[57] = "";
    OK(cci_create_endpoint_at(find_device(), "localhost", 0, &first, NULL));
    OK(cci_create_endpoint_at(find_device(), "localhost", 0, &second, NULL));
    strcpy(wanted, uri_of(first));
    CHECK(strcmp(wanted, uri_of(second)));
    if (!strcmp(transport, "sm")) {
        gethostname(host, sizeof host - 1);
        sprintf(service, "%d/4000000000", (int)getpid());
        sprintf(wanted, "sm:///tmp/cci/sm/%s/%s", host, service);
    } else {
        strcpy(service, strrchr(wanted, ':') + 1);
        GIVES(CCI_EINVAL, cci_create_endpoint_at(find_device(), "65536", 0, &second, NULL));
    }
    OK(cci_destroy_endpoint(first));
    OK(cci_create_endpoint_at(find_device(), service, 0, &pair.server, NULL));
    CHECK(!strcmp(uri_of(pair.server), wanted));
    GIVES(CCI_EBUSY, cci_create_endpoint_at(find_device(), service, 0, &second, NULL));
    join(&pair, CCI_CONN_ATTR_RO);
}

static void padding_is_zero_and_stray_flags_are_ignored(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RU);
    const char text[] = "0123456789012345678901234567890123456789012345678901234567890123456789012345";
    for (uint32_t len = sizeof text - 1; len > 0; len--) {
        OK(cci_send(pair.out, text, len, NULL, ~(CCI_FLAG_BLOCKING | CCI_FLAG_SILENT)));
        cci_event_t *event = expect(pair.server, CCI_EVENT_RECV);
        CHECK(strlen(event->recv.ptr) == len && (uintptr_t)event->recv.ptr % 8 == 0);
        OK(cci_return_event(event));
        expect_send(pair.client, CCI_SUCCESS, 0);
    }
    uint32_t words[2];
    memcpy(words, (const char *)pair.in + 16, sizeof words);
    CHECK(words[0] == CCI_CONN_ATTR_RU && words[1] == 0);
    OK(cci_connect(pair.client, uri_of(pair.server), text, 8, CCI_CONN_ATTR_UU, NULL, 0, NULL));
    cci_event_t *request = expect(pair.server, CCI_EVENT_CONNECT_REQUEST);
    memcpy(words, (const char *)request + 16, sizeof words);
    CHECK(words[0] == CCI_CONN_ATTR_UU && words[1] == 0 && strlen(request->request.data_ptr) == 8);
}

static void null_and_zero_is_an_empty_message_but_no_completion_message(void)
{
    static char ours[8], theirs[8];
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    cci_rma_handle_t *local = expose(pair.client, ours, 8, 0), *remote = expose(pair.server, theirs, 8, BOTH);
    OK(cci_send(pair.out, NULL, 0, NULL, 0));
    OK(cci_sendv(pair.out, NULL, 0, NULL, 0));
    OK(cci_rma(pair.out, NULL, 0, local, 0, remote, 0, 8, NULL, CCI_FLAG_WRITE));
    OK(cci_rma(pair.out, "", 0, local, 0, remote, 0, 8, NULL, CCI_FLAG_WRITE | CCI_FLAG_BLOCKING));
    OK(cci_send(pair.out, "end", 3, NULL, 0));
    expect_message(pair.server, "", 0);
    expect_message(pair.server, "", 0);
    expect_message(pair.server, "end", 3);
}

static void the_event_pointer_alone_tells_whether_an_event_came(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    cci_event_t *event = NULL;
    OK(cci_send(pair.out, "x", 1, NULL, 0));
    UNTIL(event) cci_get_event(pair.server, &event);
    OK(cci_return_event(event));
    GIVES(CCI_EAGAIN, cci_get_event(pair.server, &event));
    CHECK(!event);
}

static void any_time_can_be_set_even_after_the_peer_has_gone(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    const uint32_t times[] = {UINT32_MAX, 1, 0};
    OK(cci_disconnect(pair.in));
    UNTIL(cci_send(pair.out, "x", 1, NULL, CCI_FLAG_BLOCKING) == CCI_ERR_DISCONNECTED) usleep(50);
    expect_nothing(pair.client);
    for (size_t i = 0; i < COUNT(times); i++) {
        set_number(pair.server, CCI_OPT_ENDPT_SEND_TIMEOUT, times[i]);
        set_number(pair.server, CCI_OPT_ENDPT_KEEPALIVE_TIMEOUT, times[i]);
        set_number(pair.out, CCI_OPT_CONN_SEND_TIMEOUT, times[i]);
        CHECK(get_number(pair.out, CCI_OPT_CONN_SEND_TIMEOUT) == times[i]);
    }
    set_number(pair.out, CCI_OPT_CONN_KEEPALIVE_TIMEOUT, 1000);
    CHECK(expect(pair.client, CCI_EVENT_KEEPALIVE_TIMEDOUT)->keepalive.connection == pair.out);
    OK(cci_disconnect(pair.out));
}

static void rights_are_checked_unless_the_environment_says_otherwise(void)
{
    static char ours[8], theirs[8];
    const int rights[] = {0, CCI_FLAG_READ, CCI_FLAG_WRITE, BOTH};
    for (int ignored = 0; ignored < 2; ignored++) {
        struct pair pair = open_pair(CCI_CONN_ATTR_RO);
        cci_rma_handle_t *local = expose(pair.client, ours, 8, 0);
        for (size_t i = 0; i < COUNT(rights); i++) {
            cci_rma_handle_t *remote = expose(pair.server, theirs, 8, rights[i]);
            for (int way = CCI_FLAG_READ; way <= CCI_FLAG_WRITE; way *= 2)
                GIVES(ignored || (rights[i] & way) ? CCI_SUCCESS : CCI_ERR_RMA_HANDLE,
                      cci_rma(pair.out, NULL, 0, local, 0, remote, 0, 8, NULL, way | CCI_FLAG_BLOCKING));
        }
        OK(cci_finalize());
        setenv("CCI_RMA_RIGHTS", ignored ? "" : "ignore", 1);
        init();
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(a_copy_of_a_handle_works_and_arguments_are_read_during_the_call),
        CASE(the_first_half_of_a_remote_handle_is_enough_and_is_still_checked),
        CASE(events_are_held_returned_anyhow_or_never),
        CASE(the_devices_size_fits_and_nothing_is_lost_or_reordered),
        CASE(enobufs_clears_without_polling),
        CASE(blocking_sends_to_itself_work_while_many_threads_poll),
        CASE(a_service_is_a_port_two_numbers_or_other_text),
        CASE(padding_is_zero_and_stray_flags_are_ignored),
        CASE(null_and_zero_is_an_empty_message_but_no_completion_message),
        CASE(the_event_pointer_alone_tells_whether_an_event_came),
        CASE(any_time_can_be_set_even_after_the_peer_has_gone),
        CASE(rights_are_checked_unless_the_environment_says_otherwise),
    };
    return run_cases(argc, argv, cases, COUNT(cases));
}
