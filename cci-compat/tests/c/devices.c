/* Prints the devices. Given `open`, it also sends between two default endpoints, and prints the first one's URI. */
#include "support.h"

int main(int argc, char **argv)
{
    uint32_t caps;
    cci_device_t *const *devices;
    int status = cci_init(CCI_ABI_VERSION, 0, &caps);
    if (status != CCI_SUCCESS)
        return puts(cci_strerror(NULL, status)) < 0;
    OK(cci_get_devices(&devices));
    for (cci_device_t *const *device = devices; *device; device++) {
        printf("%s %s", (*device)->name, (*device)->transport);
        for (const char *const *pair = (*device)->conf_argv; *pair; pair++)
            printf(" %s", *pair);
        puts("");
    }
    if (argc > 1 && !strcmp(argv[1], "open")) {
        struct pair pair;
        OK(cci_create_endpoint(NULL, 0, &pair.client, NULL));
        OK(cci_create_endpoint(NULL, 0, &pair.server, NULL));
        CHECK(pair.client->device == devices[0]);
        join(&pair, CCI_CONN_ATTR_RO);
        OK(cci_send(pair.out, "x", 1, NULL, 0));
        expect_message(pair.server, "x", 1);
        puts(uri_of(pair.client));
    }
    return cci_finalize();
}
