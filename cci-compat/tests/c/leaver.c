/* Returns from main with a connection open at both ends, as many CCI programs do. */
#include "support.h"

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    transport = argv[1];
    init();
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    OK(cci_send(pair.out, "last", 4, NULL, CCI_FLAG_SILENT));
    return 0;
}
