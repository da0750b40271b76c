/* Talks to a Rust program at the URI given. It gets a handle, reads the region, and writes it back reversed. */
#include "support.h"

int main(int argc, char **argv)
{
    static char memory[4096], reversed[4096];
    CHECK(argc == 3);
    transport = argv[1];
    init();
    cci_endpoint_t *endpoint = open_endpoint();
    OK(cci_connect(endpoint, argv[2], "from C", 6, CCI_CONN_ATTR_RU, NULL, 0, NULL));
    cci_connection_t *connection = opened(endpoint, CCI_EVENT_CONNECT);
    cci_event_t *event = expect(endpoint, CCI_EVENT_RECV);
    CHECK(event->recv.len == sizeof(cci_rma_handle_t));

    cci_rma_handle_t *in = expose(endpoint, memory, 4096, 0), *out = expose(endpoint, reversed, 4096, CCI_FLAG_READ);
    OK(cci_rma(connection, NULL, 0, in, 0, event->recv.ptr, 0, 4096, NULL, CCI_FLAG_READ | CCI_FLAG_BLOCKING));
    for (int i = 0; i < 4096; i++)
        reversed[i] = memory[4095 - i];
    OK(cci_rma(connection, out, 32, out, 0, event->recv.ptr, 0, 4096, NULL, CCI_FLAG_WRITE | CCI_FLAG_SILENT));
    expect_message(endpoint, "read yours", 10);
    return cci_finalize();
}
