/* Connects to the URI given, and prints the status. If that is success, it waits for a peer to connect and say bye. */
#include "support.h"

int main(int argc, char **argv)
{
    cci_endpoint_t *endpoint;
    CHECK(argc == 2);
    init();
    OK(cci_create_endpoint(NULL, 0, &endpoint, NULL));
    OK(cci_connect(endpoint, argv[1], NULL, 0, CCI_CONN_ATTR_RO, NULL, 0, NULL));
    cci_event_t *event = expect(endpoint, CCI_EVENT_CONNECT);
    puts(cci_strerror(endpoint, event->connect.status));
    if (event->connect.status == CCI_SUCCESS) {
        accept_next(endpoint);
        expect_message(endpoint, "bye", 3);
    }
    return cci_finalize();
}
