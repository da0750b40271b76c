/* The layout of every struct on 64-bit Linux, and the value of every constant. It is both C99 and C++. */
#include <cci.h>
#include <stddef.h>
#include <string.h>

static int failures;

#define CHECK(condition) (void)((condition) || (failures++, fprintf(stderr, "line %d: %s\n", __LINE__, #condition)))
#define FIELD(type, field, offset, size) \
    CHECK(offsetof(type, field) == (offset) && sizeof(((type *)0)->field) == (size))
#define STATUS(name, value) CHECK((name) == (value) && !strcmp(cci_strerror(NULL, name), #name))
#define EVENT(name, value) CHECK((name) == (value) && !strcmp(cci_event_type_str(name), #name))

/* A repeated declaration compiles only if its types are the same, const included. */
BEGIN_C_DECLS
extern const struct cci_device a_device;
extern cci_device_t a_device;
extern const struct cci_endpoint an_endpoint;
extern cci_endpoint_t an_endpoint;
extern const struct cci_connection a_connection;
extern cci_connection_t a_connection;
extern const struct cci_rma_handle a_handle;
extern cci_rma_handle_t a_handle;
extern const union cci_event an_event;
extern cci_event_t an_event;
extern struct cci_alignment an_alignment;
extern cci_alignment_t an_alignment;
extern enum cci_endpoint_flags some_flags;
extern cci_endpoint_flags_t some_flags;
CCI_DECLSPEC int cci_init(uint32_t, uint32_t, uint32_t *);
int cci_finalize(void);
int cci_get_devices(cci_device_t *const **);
int cci_create_endpoint(cci_device_t *, int, cci_endpoint_t **, int *);
int cci_create_endpoint_at(cci_device_t *, const char *, int, cci_endpoint_t **, int *);
int cci_destroy_endpoint(cci_endpoint_t *);
const char *cci_strerror(cci_endpoint_t *, enum cci_status);
int cci_connect(cci_endpoint_t *, const char *, const void *, uint32_t, enum cci_conn_attribute, const void *, int,
                const struct timeval *);
int cci_accept(cci_event_t *, const void *);
int cci_reject(cci_event_t *);
int cci_disconnect(cci_connection_t *);
int cci_get_event(cci_endpoint_t *, cci_event_t **);
int cci_return_event(cci_event_t *);
int cci_arm_os_handle(cci_endpoint_t *, int);
int cci_set_opt(const void *, enum cci_opt_name, const void *);
int cci_get_opt(const void *, enum cci_opt_name, void *);
int cci_send(cci_connection_t *, const void *, uint32_t, const void *, int);
int cci_sendv(cci_connection_t *, const struct iovec *, uint32_t, const void *, int);
int cci_rma_register(cci_endpoint_t *, void *, uint64_t, int, cci_rma_handle_t **);
int cci_rma_deregister(cci_endpoint_t *, cci_rma_handle_t *);
int cci_rma(cci_connection_t *, const void *, uint32_t, cci_rma_handle_t *, uint64_t, cci_rma_handle_t *, uint64_t,
            uint64_t, const void *, int);
END_C_DECLS

static void constants(void)
{
    CHECK(CCI_ABI_VERSION == 2 && CCI_CONN_REQ_LEN == 1024);
    CHECK(CCI_FLAG_BLOCKING == 1 && CCI_FLAG_NO_COPY == 2 && CCI_FLAG_SILENT == 8);
    CHECK(CCI_FLAG_READ == 16 && CCI_FLAG_WRITE == 32 && CCI_FLAG_FENCE == 64);
    CHECK(CCI_CONN_ATTR_RO == 0 && CCI_CONN_ATTR_RU == 1 && CCI_CONN_ATTR_UU == 2);
    CHECK(CCI_CONN_ATTR_UU_MC_TX == 3 && CCI_CONN_ATTR_UU_MC_RX == 4);
    CHECK(CCI_OPT_ENDPT_SEND_TIMEOUT == 0 && CCI_OPT_ENDPT_RECV_BUF_COUNT == 1 && CCI_OPT_ENDPT_SEND_BUF_COUNT == 2);
    CHECK(CCI_OPT_ENDPT_KEEPALIVE_TIMEOUT == 3 && CCI_OPT_ENDPT_URI == 4 && CCI_OPT_ENDPT_RMA_ALIGN == 5);
    CHECK(CCI_OPT_CONN_SEND_TIMEOUT == 6 && CCI_OPT_CONN_KEEPALIVE_TIMEOUT == 7);

    STATUS(CCI_SUCCESS, 0);
    STATUS(CCI_ERROR, 1);
    STATUS(CCI_ERR_DISCONNECTED, 2);
    STATUS(CCI_ERR_RNR, 3);
    STATUS(CCI_ERR_DEVICE_DEAD, 4);
    STATUS(CCI_ERR_RMA_HANDLE, 5);
    STATUS(CCI_ERR_RMA_OP, 6);
    STATUS(CCI_ERR_NOT_IMPLEMENTED, 7);
    STATUS(CCI_ERR_NOT_FOUND, 8);
    STATUS(CCI_EINVAL, EINVAL);
    STATUS(CCI_ETIMEDOUT, ETIMEDOUT);
    STATUS(CCI_ENOMEM, ENOMEM);
    STATUS(CCI_ENODEV, ENODEV);
    STATUS(CCI_ENETDOWN, ENETDOWN);
    STATUS(CCI_EBUSY, EBUSY);
    STATUS(CCI_ERANGE, ERANGE);
    STATUS(CCI_EAGAIN, EAGAIN);
    STATUS(CCI_ENOBUFS, ENOBUFS);
    STATUS(CCI_EMSGSIZE, EMSGSIZE);
    STATUS(CCI_ENOMSG, ENOMSG);
    STATUS(CCI_EADDRNOTAVAIL, EADDRNOTAVAIL);
    STATUS(CCI_ECONNREFUSED, ECONNREFUSED);
    CHECK(!strcmp(cci_strerror(NULL, (cci_status_t)77), "unknown status"));

    EVENT(CCI_EVENT_NONE, 0);
    EVENT(CCI_EVENT_SEND, 1);
    EVENT(CCI_EVENT_RECV, 2);
    EVENT(CCI_EVENT_CONNECT, 3);
    EVENT(CCI_EVENT_CONNECT_REQUEST, 4);
    EVENT(CCI_EVENT_ACCEPT, 5);
    EVENT(CCI_EVENT_KEEPALIVE_TIMEDOUT, 6);
    EVENT(CCI_EVENT_ENDPOINT_DEVICE_FAILED, 7);
}

static void objects(void)
{
    CHECK(sizeof(cci_device_t) == 72 && sizeof(cci_endpoint_t) == 8 && sizeof(cci_connection_t) == 32);
    CHECK(sizeof(cci_rma_handle_t) == 32 && sizeof(cci_alignment_t) == 24);
    FIELD(cci_device_t, name, 0, 8);
    FIELD(cci_device_t, transport, 8, 8);
    FIELD(cci_device_t, up, 16, 4);
    FIELD(cci_device_t, info, 24, 8);
    FIELD(cci_device_t, conf_argv, 32, 8);
    FIELD(cci_device_t, max_send_size, 40, 4);
    FIELD(cci_device_t, rate, 48, 8);
    FIELD(cci_device_t, pci.domain, 56, 4);
    FIELD(cci_device_t, pci.bus, 60, 4);
    FIELD(cci_device_t, pci.dev, 64, 4);
    FIELD(cci_device_t, pci.func, 68, 4);
    FIELD(cci_endpoint_t, device, 0, 8);
    FIELD(cci_connection_t, max_send_size, 0, 4);
    FIELD(cci_connection_t, endpoint, 8, 8);
    FIELD(cci_connection_t, attribute, 16, 4);
    FIELD(cci_connection_t, context, 24, 8);
    FIELD(cci_rma_handle_t, stuff[3], 24, 8);
    FIELD(cci_alignment_t, rma_write_local_addr, 0, 4);
    FIELD(cci_alignment_t, rma_write_remote_addr, 4, 4);
    FIELD(cci_alignment_t, rma_write_length, 8, 4);
    FIELD(cci_alignment_t, rma_read_local_addr, 12, 4);
    FIELD(cci_alignment_t, rma_read_remote_addr, 16, 4);
    FIELD(cci_alignment_t, rma_read_length, 20, 4);
}

#define MEMBER(member, tag, size)                               \
    CHECK(sizeof(struct tag) == (size) && sizeof(tag##_t) == (size)); \
    FIELD(cci_event_t, member, 0, size);                        \
    FIELD(cci_event_t, member.type, 0, 4)

static void events(void)
{
    CHECK(sizeof(cci_event_t) == 24);
    FIELD(cci_event_t, type, 0, 4);
    MEMBER(send, cci_event_send, 24);
    FIELD(cci_event_t, send.status, 4, 4);
    FIELD(cci_event_t, send.connection, 8, 8);
    FIELD(cci_event_t, send.context, 16, 8);
    MEMBER(recv, cci_event_recv, 24);
    FIELD(cci_event_t, recv.len, 4, 4);
    FIELD(cci_event_t, recv.ptr, 8, 8);
    FIELD(cci_event_t, recv.connection, 16, 8);
    MEMBER(connect, cci_event_connect, 24);
    FIELD(cci_event_t, connect.status, 4, 4);
    FIELD(cci_event_t, connect.context, 8, 8);
    FIELD(cci_event_t, connect.connection, 16, 8);
    MEMBER(accept, cci_event_accept, 24);
    FIELD(cci_event_t, accept.status, 4, 4);
    FIELD(cci_event_t, accept.context, 8, 8);
    FIELD(cci_event_t, accept.connection, 16, 8);
    MEMBER(request, cci_event_connect_request, 24);
    FIELD(cci_event_t, request.data_len, 4, 4);
    FIELD(cci_event_t, request.data_ptr, 8, 8);
    FIELD(cci_event_t, request.attribute, 16, 4);
    MEMBER(keepalive, cci_event_keepalive_timedout, 16);
    FIELD(cci_event_t, keepalive.connection, 8, 8);
    MEMBER(dev_failed, cci_event_endpoint_device_failed, 16);
    FIELD(cci_event_t, dev_failed.endpoint, 8, 8);
}

int main(void)
{
    /* cci.h brings these in, with stdio.h and errno.h. */
    CHECK(sizeof(struct timeval) + sizeof(struct iovec) + sizeof(ssize_t) == 40);
    constants();
    objects();
    events();
    return failures != 0;
}
