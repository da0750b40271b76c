/* Peers in other processes that leave, die, freeze or never poll. */
#include "support.h"

enum { LAST_WORDS = 500, BULK = 4096 };

static cci_endpoint_t *endpoint;
static cci_connection_t *connection;
static pid_t peer;
static char bulk[BULK];

/* The other process. It connects, and then plays its role. */
static int play(const char *role, const char *uri)
{
    alarm(2 * (unsigned)PATIENCE);
    init();
    endpoint = open_endpoint();
    OK(cci_connect(endpoint, uri, NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, NULL));
    connection = opened(endpoint, CCI_EVENT_CONNECT);
    if (!strcmp(role, "idle")) {
        OK(cci_send(connection, "ready", 5, NULL, CCI_FLAG_BLOCKING));
    } else if (!strcmp(role, "flood")) {
        int sent = 0, status;
        set_number(connection, CCI_OPT_CONN_SEND_TIMEOUT, 0);
        while ((status = cci_send(connection, memcpy(bulk, &sent, sizeof sent), BULK, NULL, CCI_FLAG_SILENT)) == 0)
            CHECK(++sent < 100000);
        GIVES(CCI_ENOBUFS, status);
        kill(getppid(), SIGUSR1);
        UNTIL(cci_send(connection, &sent, sizeof sent, NULL, CCI_FLAG_SILENT) == CCI_SUCCESS) usleep(50);
    } else {
        for (int i = 0; i < LAST_WORDS; i++)
            OK(cci_send(connection, memcpy(bulk, &i, sizeof i), BULK, NULL, 0));
        if (!strcmp(role, "disconnect"))
            OK(cci_disconnect(connection));
        if (!strcmp(role, "destroy"))
            _exit(cci_destroy_endpoint(endpoint));
        if (!strcmp(role, "exit"))
            return 0;
    }
    for (;;)
        pause();
}

static void start_peer(const char *role)
{
    endpoint = open_endpoint();
    const char *uri = uri_of(endpoint);
    CHECK((peer = fork()) >= 0);
    if (!peer) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl(program, program, transport, role, uri, (char *)NULL);
        _exit(1);
    }
    connection = accept_next(endpoint);
    if (!strcmp(role, "idle"))
        expect_message(endpoint, "ready", 5);
}

static void signal_peer(int number)
{
    CHECK(!kill(peer, number));
    CHECK(waitpid(peer, NULL, WUNTRACED) == peer);
}

static void last_messages_arrive_however_the_sender_leaves(void)
{
    const char *roles[] = {"disconnect", "destroy", "exit", "sleep"};
    for (size_t role = 0; role < COUNT(roles); role++) {
        start_peer(roles[role]);
        for (int i = 0; i < LAST_WORDS; i++)
            expect_message(endpoint, memcpy(bulk, &i, sizeof i), BULK);
        signal_peer(SIGKILL);
    }
}

static void a_killed_peer_fails_every_operation_and_trips_the_keepalive(void)
{
    start_peer("idle");
    set_number(endpoint, CCI_OPT_ENDPT_KEEPALIVE_TIMEOUT, UINT32_MAX);
    signal_peer(SIGSTOP);
    /* Enough that the last cannot have reached the frozen peer's memory. */
    int sent = 0, failed = 0;
    while (cci_send(connection, bulk, BULK, CONTEXT(sent), 0) == CCI_SUCCESS)
        sent++;
    signal_peer(SIGKILL);
    for (int i = 0; i < sent; i++) {
        cci_event_t *event = expect(endpoint, CCI_EVENT_SEND);
        CHECK(event->send.context == CONTEXT(i));
        if (failed || event->send.status != CCI_SUCCESS) {
            GIVES(CCI_ERR_DISCONNECTED, event->send.status);
            failed++;
        }
        OK(cci_return_event(event));
    }
    CHECK(failed);
    CHECK(expect(endpoint, CCI_EVENT_KEEPALIVE_TIMEDOUT)->keepalive.connection == connection);
    expect_nothing(endpoint);
    CHECK(connection->context == CONTEXT(2) && !get_number(connection, CCI_OPT_CONN_KEEPALIVE_TIMEOUT));
    GIVES(CCI_ERR_DISCONNECTED, cci_send(connection, "x", 1, NULL, 0));
    OK(cci_disconnect(connection));
}

static void a_peer_that_disconnects_trips_the_keepalive_only_when_its_time_has_run_out(void)
{
    for (int set_late = 0; set_late < 2; set_late++) {
        start_peer("disconnect");
        if (!set_late)
            set_number(connection, CCI_OPT_CONN_KEEPALIVE_TIMEOUT, 1500000);
        for (int i = 0; i < LAST_WORDS; i++)
            expect_message(endpoint, memcpy(bulk, &i, sizeof i), BULK);
        usleep(200000);
        expect_nothing(endpoint);
        if (set_late)
            set_number(connection, CCI_OPT_CONN_KEEPALIVE_TIMEOUT, 1500000);
        expect_nothing(endpoint);
        CHECK(expect(endpoint, CCI_EVENT_KEEPALIVE_TIMEDOUT)->keepalive.connection == connection);
        CHECK(!get_number(connection, CCI_OPT_CONN_KEEPALIVE_TIMEOUT));
        expect_nothing(endpoint);
        signal_peer(SIGKILL);
    }
}

static void a_frozen_peer_trips_the_keepalive_once_and_the_connection_lives(void)
{
    start_peer("idle");
    signal_peer(SIGSTOP);
    set_number(connection, CCI_OPT_CONN_KEEPALIVE_TIMEOUT, 100000);
    CHECK(expect(endpoint, CCI_EVENT_KEEPALIVE_TIMEDOUT)->keepalive.connection == connection);
    CHECK(!get_number(connection, CCI_OPT_CONN_KEEPALIVE_TIMEOUT));
    usleep(250000);
    CHECK(!kill(peer, SIGCONT));
    OK(cci_send(connection, "x", 1, NULL, CCI_FLAG_BLOCKING));
    expect_nothing(endpoint);
    signal_peer(SIGKILL);
}

static void a_frozen_peer_times_sends_out(void)
{
    start_peer("idle");
    signal_peer(SIGSTOP);
    set_number(connection, CCI_OPT_CONN_SEND_TIMEOUT, 200000);
    int status;
    UNTIL((status = cci_send(connection, bulk, BULK, NULL, CCI_FLAG_BLOCKING)) != CCI_SUCCESS) continue;
    GIVES(CCI_ETIMEDOUT, status);
    GIVES(CCI_ERR_DISCONNECTED, cci_send(connection, "x", 1, NULL, 0));
    signal_peer(SIGKILL);
}

static volatile sig_atomic_t flood_was_stopped;

static void note_stop(int number)
{
    flood_was_stopped = number;
}

static void a_flood_of_a_receiver_that_never_polls_is_held_back_and_kept(void)
{
    signal(SIGUSR1, note_stop);
    start_peer("flood");
    UNTIL(flood_was_stopped) usleep(1000);
    for (int i = 0, last = 0; !last; i++) {
        cci_event_t *event = expect(endpoint, CCI_EVENT_RECV);
        CHECK(*(const int *)event->recv.ptr == i);
        last = event->recv.len != BULK;
        CHECK(!last || i > 1000);
        OK(cci_return_event(event));
    }
    signal_peer(SIGKILL);
}

static void a_forked_child_gets_errors_and_leaves_the_parent_alone(void)
{
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    int status;
    CHECK((peer = fork()) >= 0);
    if (!peer) {
        GIVES(CCI_ERR_DEVICE_DEAD, cci_send(pair.out, "child", 5, NULL, 0));
        CHECK(expect(pair.client, CCI_EVENT_ENDPOINT_DEVICE_FAILED)->dev_failed.endpoint == pair.client);
        _exit(cci_finalize());
    }
    CHECK(waitpid(peer, &status, 0) == peer && status == 0);
    OK(cci_send(pair.out, "parent", 6, NULL, 0));
    expect_message(pair.server, "parent", 6);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(last_messages_arrive_however_the_sender_leaves),
        CASE(a_killed_peer_fails_every_operation_and_trips_the_keepalive),
        CASE(a_peer_that_disconnects_trips_the_keepalive_only_when_its_time_has_run_out),
        CASE(a_frozen_peer_trips_the_keepalive_once_and_the_connection_lives),
        CASE(a_frozen_peer_times_sends_out),
        CASE(a_flood_of_a_receiver_that_never_polls_is_held_back_and_kept),
        CASE(a_forked_child_gets_errors_and_leaves_the_parent_alone),
    };
    if (argc == 4) {
        transport = argv[1];
        return play(argv[2], argv[3]);
    }
    return run_cases(argc, argv, cases, COUNT(cases));
}
