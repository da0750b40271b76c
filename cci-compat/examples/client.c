/*
 * Sends one message to an echo server, and prints the reply.
 *
 *   cc cci-compat/examples/client.c -Icci-compat/include -Ltarget/release -lcci -o client
 *   LD_LIBRARY_PATH=target/release ./client tcp://127.0.0.1:5555 hello
 */
#include <cci.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

static void check(int status, const char *what)
{
    if (status != CCI_SUCCESS) {
        fprintf(stderr, "%s: %s\n", what, cci_strerror(NULL, (cci_status_t)status));
        exit(1);
    }
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: client URI MESSAGE\n");
        return 2;
    }
    uint32_t caps;
    cci_device_t *const *device;
    check(cci_init(CCI_ABI_VERSION, 0, &caps), "cci_init");
    check(cci_get_devices(&device), "cci_get_devices");
    while (*device && strncmp(argv[1], (*device)->transport, strlen((*device)->transport)))
        device++;
    check(*device ? CCI_SUCCESS : CCI_ENODEV, argv[1]);

    cci_endpoint_t *endpoint;
    struct pollfd ready = {-1, POLLIN, 0};
    struct timeval timeout = {10, 0};
    check(cci_create_endpoint(*device, 0, &endpoint, &ready.fd), "cci_create_endpoint");
    check(cci_connect(endpoint, argv[1], NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, &timeout), "cci_connect");

    for (int done = 0; !done;) {
        cci_event_t *event;
        if (cci_get_event(endpoint, &event) != CCI_SUCCESS) {
            check(poll(&ready, 1, 30000) ? CCI_SUCCESS : CCI_ETIMEDOUT, "no reply");
            continue;
        }
        if (event->type == CCI_EVENT_CONNECT) {
            check(event->connect.status, "cannot connect");
            check(cci_send(event->connect.connection, argv[2], (uint32_t)strlen(argv[2]), NULL, 0), "cci_send");
        } else if (event->type == CCI_EVENT_SEND) {
            check(event->send.status, "the send failed");
        } else if (event->type == CCI_EVENT_RECV) {
            printf("%.*s\n", (int)event->recv.len, (const char *)event->recv.ptr);
            done = 1;
        }
        cci_return_event(event);
    }
    return cci_finalize();
}
