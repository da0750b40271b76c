/*
 * The CCI 2 interface of fabricci. Both ends of a connection must use this library.
 *
 * Every function but cci_strerror returns a cci_status. A NULL where something is needed gives CCI_EINVAL. Any
 * thread may make any call, except that nothing may use an endpoint, or its events, connections and handles,
 * once cci_destroy_endpoint or the last cci_finalize has begun.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef CCI_H
#define CCI_H

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/time.h>
#include <sys/types.h>
#include <sys/uio.h>

#undef BEGIN_C_DECLS
#undef END_C_DECLS
#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

#ifndef CCI_DECLSPEC
#define CCI_DECLSPEC
#endif

BEGIN_C_DECLS

/* ---- Constants ---- */

#define CCI_ABI_VERSION 2     /* what to pass to cci_init */
#define CCI_CONN_REQ_LEN 1024 /* the most bytes that cci_connect carries */

#define CCI_FLAG_BLOCKING 1 /* wait, and return the outcome in place of an event */
#define CCI_FLAG_NO_COPY 2  /* allowed, with no effect: a message is always copied during the call */
#define CCI_FLAG_SILENT 8   /* raise an event only on failure */
#define CCI_FLAG_READ 16    /* cci_rma: fetch from the peer. cci_rma_register: peers may read */
#define CCI_FLAG_WRITE 32   /* cci_rma: store at the peer. cci_rma_register: peers may write */
#define CCI_FLAG_FENCE 64   /* cci_rma: start only when the connection's earlier RMA has ended */

typedef enum cci_status {
    CCI_SUCCESS = 0,
    CCI_ERROR = 1,                     /* no other status fits: CCI_DEBUG=1 shows the cause */
    CCI_ERR_DISCONNECTED = 2,          /* the connection has ended */
    CCI_ERR_RNR = 3,                   /* never given: a slow receiver holds its sender back */
    CCI_ERR_DEVICE_DEAD = 4,           /* the endpoint is closed, or belongs to the parent process */
    CCI_ERR_RMA_HANDLE = 5,            /* a wrong handle, right or remote range */
    CCI_ERR_RMA_OP = 6,                /* the link failed to move the bytes, or a fence follows a failure */
    CCI_ERR_NOT_IMPLEMENTED = 7,       /* multicast */
    CCI_ERR_NOT_FOUND = 8,             /* never given */
    CCI_EINVAL = EINVAL,               /* a wrong argument */
    CCI_ETIMEDOUT = ETIMEDOUT,         /* a connect or a send ran out of time */
    CCI_ENOMEM = ENOMEM,               /* memory or descriptors ran out */
    CCI_ENODEV = ENODEV,               /* no such device, or cci_init was not called */
    CCI_ENETDOWN = ENETDOWN,           /* the device is down */
    CCI_EBUSY = EBUSY,                 /* something else listens on the address */
    CCI_ERANGE = ERANGE,               /* never given */
    CCI_EAGAIN = EAGAIN,               /* no event waits */
    CCI_ENOBUFS = ENOBUFS,             /* the connection is full, and nothing was sent */
    CCI_EMSGSIZE = EMSGSIZE,           /* the message is longer than max_send_size */
    CCI_ENOMSG = ENOMSG,               /* never given */
    CCI_EADDRNOTAVAIL = EADDRNOTAVAIL, /* cci_connect: the host is unknown */
    CCI_ECONNREFUSED = ECONNREFUSED    /* the peer's program rejected the connection */
} cci_status_t;

typedef enum cci_conn_attribute {
    CCI_CONN_ATTR_RO,       /* reliable, ordered */
    CCI_CONN_ATTR_RU,       /* reliable, in any order */
    CCI_CONN_ATTR_UU,       /* unreliable, and without RMA */
    CCI_CONN_ATTR_UU_MC_TX, /* multicast: not implemented */
    CCI_CONN_ATTR_UU_MC_RX  /* multicast: not implemented */
} cci_conn_attribute_t;

typedef enum cci_event_type {
    CCI_EVENT_NONE,
    CCI_EVENT_SEND,
    CCI_EVENT_RECV,
    CCI_EVENT_CONNECT,
    CCI_EVENT_CONNECT_REQUEST,
    CCI_EVENT_ACCEPT,
    CCI_EVENT_KEEPALIVE_TIMEDOUT,
    CCI_EVENT_ENDPOINT_DEVICE_FAILED
} cci_event_type_t;

/* Times are uint32_t microseconds, where 0 means off. Counts are uint32_t. */
typedef enum cci_opt_name {
    CCI_OPT_ENDPT_SEND_TIMEOUT,      /* how long a peer may take nothing; for new connections */
    CCI_OPT_ENDPT_RECV_BUF_COUNT,    /* how many returned buffers are kept for reuse */
    CCI_OPT_ENDPT_SEND_BUF_COUNT,    /* how many operations may be unfinished; a connection gets up to half */
    CCI_OPT_ENDPT_KEEPALIVE_TIMEOUT, /* how long a peer may be silent; for open and new connections */
    CCI_OPT_ENDPT_URI,               /* read only: a char * for the caller to free */
    CCI_OPT_ENDPT_RMA_ALIGN,         /* read only: a cci_alignment_t */
    CCI_OPT_CONN_SEND_TIMEOUT,
    CCI_OPT_CONN_KEEPALIVE_TIMEOUT
} cci_opt_name_t;

/* No endpoint flag exists. The enumerator keeps the name that older programs may mention. */
typedef enum cci_endpoint_flags { bogus_must_have_something_here } cci_endpoint_flags_t;

/* ---- Objects ---- */

typedef int cci_os_handle_t;
typedef const void cci_opt_handle_t; /* an endpoint or a connection */

/* Valid until the last cci_finalize. */
typedef const struct cci_device {
    const char *name;
    const char *transport;
    unsigned up;
    const char *info;
    const char *const *conf_argv; /* "key=value" strings, then NULL; itself never NULL */
    uint32_t max_send_size;
    uint64_t rate; /* bits a second, or 0 */
    struct {
        uint32_t domain, bus, dev, func; /* all ones if unknown */
    } pci;
} cci_device_t;

typedef const struct cci_endpoint {
    cci_device_t *device;
} cci_endpoint_t;

/* Valid until cci_disconnect, even if the peer has gone. */
typedef const struct cci_connection {
    uint32_t max_send_size;
    cci_endpoint_t *endpoint;
    cci_conn_attribute_t attribute;
    void *context;
} cci_connection_t;

/* Plain bytes: a copy, at any alignment, works wherever the original does. */
typedef const struct cci_rma_handle {
    uint64_t stuff[4];
} cci_rma_handle_t;

/* Each field is 0, since RMA needs no alignment. */
typedef struct cci_alignment {
    uint32_t rma_write_local_addr;
    uint32_t rma_write_remote_addr;
    uint32_t rma_write_length;
    uint32_t rma_read_local_addr;
    uint32_t rma_read_remote_addr;
    uint32_t rma_read_length;
} cci_alignment_t;

/* ---- Events ---- */

/* A send or an RMA has ended. */
typedef struct cci_event_send {
    cci_event_type_t type;
    cci_status_t status;
    cci_connection_t *connection;
    void *context;
} cci_event_send_t;

/* A message has come. Its bytes are 8-byte aligned, and a zero byte follows them. */
typedef struct cci_event_recv {
    cci_event_type_t type;
    uint32_t len;
    const void *ptr;
    cci_connection_t *connection;
} cci_event_recv_t;

/* A cci_connect has ended. */
typedef struct cci_event_connect {
    cci_event_type_t type;
    cci_status_t status;
    void *context;
    cci_connection_t *connection; /* NULL on failure */
} cci_event_connect_t;

/* A peer asks for a connection. */
typedef struct cci_event_connect_request {
    cci_event_type_t type;
    uint32_t data_len;
    const void *data_ptr;
    cci_conn_attribute_t attribute;
} cci_event_connect_request_t;

/* A cci_accept has ended. */
typedef struct cci_event_accept {
    cci_event_type_t type;
    cci_status_t status;
    void *context;
    cci_connection_t *connection; /* NULL on failure */
} cci_event_accept_t;

/* The peer was silent for the keepalive time, or has gone. The connection's keepalive is now 0. */
typedef struct cci_event_keepalive_timedout {
    cci_event_type_t type;
    cci_connection_t *connection;
} cci_event_keepalive_timedout_t;

/* The endpoint is beyond use. */
typedef struct cci_event_endpoint_device_failed {
    cci_event_type_t type;
    cci_endpoint_t *endpoint;
} cci_event_endpoint_device_failed_t;

typedef const union cci_event {
    cci_event_type_t type;
    cci_event_send_t send;
    cci_event_recv_t recv;
    cci_event_connect_t connect;
    cci_event_connect_request_t request;
    cci_event_accept_t accept;
    cci_event_keepalive_timedout_t keepalive;
    cci_event_endpoint_device_failed_t dev_failed;
} cci_event_t;

/* The name of an event type's constant. */
static inline const char *cci_event_type_str(cci_event_type_t type)
{
    static const char *const names[] = {
        "CCI_EVENT_NONE",
        "CCI_EVENT_SEND",
        "CCI_EVENT_RECV",
        "CCI_EVENT_CONNECT",
        "CCI_EVENT_CONNECT_REQUEST",
        "CCI_EVENT_ACCEPT",
        "CCI_EVENT_KEEPALIVE_TIMEDOUT",
        "CCI_EVENT_ENDPOINT_DEVICE_FAILED",
    };
    return (unsigned)type < sizeof names / sizeof *names ? names[type] : "unknown event type";
}

/* ---- The library ---- */

/* Reads the configuration and finds the devices. No flags exist, and *caps becomes 0. Calls are counted. */
CCI_DECLSPEC int cci_init(uint32_t abi_version, uint32_t flags, uint32_t *caps);

/* Undoes one cci_init. The last destroys the endpoints that remain. */
CCI_DECLSPEC int cci_finalize(void);

/* Gives the devices, the default first and the rest by priority, then NULL. */
CCI_DECLSPEC int cci_get_devices(cci_device_t *const **devices);

/* The name of a status's constant. endpoint may be NULL. */
CCI_DECLSPEC const char *cci_strerror(cci_endpoint_t *endpoint, enum cci_status status);

/* ---- Endpoints ---- */

/*
 * Opens an endpoint on device, or on the default one for NULL. Unless fd is NULL it gets a descriptor that is
 * readable whenever an event waits: poll it, but never read or close it. Asking for it slows empty polls.
 */
CCI_DECLSPEC int cci_create_endpoint(cci_device_t *device, int flags, cci_endpoint_t **endpoint, cci_os_handle_t *fd);

/* The same at a chosen address of a device, which may not be NULL.
 * service is a port, or "N/M" on sm. Other text picks a free address. */
CCI_DECLSPEC int cci_create_endpoint_at(cci_device_t *device, const char *service, int flags,
                                        cci_endpoint_t **endpoint, cci_os_handle_t *fd);

/* Waits for earlier sends to arrive, then frees the endpoint with its connections, events and handles. It gives up on
 * a peer that is silent for 2 s or takes nothing for 30 s. */
CCI_DECLSPEC int cci_destroy_endpoint(cci_endpoint_t *endpoint);

/* Gives the next event, or NULL with CCI_EAGAIN. It never waits. */
CCI_DECLSPEC int cci_get_event(cci_endpoint_t *endpoint, cci_event_t **event);

/* Gives an event back, in any order and from any thread. An unanswered request is rejected. */
CCI_DECLSPEC int cci_return_event(cci_event_t *event);

/* Succeeds and changes nothing: the descriptor is always armed. */
CCI_DECLSPEC int cci_arm_os_handle(cci_endpoint_t *endpoint, int flags);

/* handle is an endpoint for CCI_OPT_ENDPT_ options, and a connection for CCI_OPT_CONN_ ones. */
CCI_DECLSPEC int cci_set_opt(cci_opt_handle_t *handle, cci_opt_name_t name, const void *value);
CCI_DECLSPEC int cci_get_opt(cci_opt_handle_t *handle, cci_opt_name_t name, void *value);

/* ---- Connections ---- */

/* Starts a connection, and a CCI_EVENT_CONNECT follows. The peer's request holds data. A NULL timeout is none. */
CCI_DECLSPEC int cci_connect(cci_endpoint_t *endpoint, const char *uri, const void *data, uint32_t len,
                             cci_conn_attribute_t attribute, const void *context, int flags,
                             const struct timeval *timeout);

/* Answer a request, once; the event must still be returned. A CCI_EVENT_ACCEPT follows cci_accept. */
CCI_DECLSPEC int cci_accept(cci_event_t *request, const void *context);
CCI_DECLSPEC int cci_reject(cci_event_t *request);

/* Ends a connection without waiting. Earlier sends still go out, and no further event names it. */
CCI_DECLSPEC int cci_disconnect(cci_connection_t *connection);

/* Send one message, and a CCI_EVENT_SEND follows. The bytes are free again on return. */
CCI_DECLSPEC int cci_send(cci_connection_t *connection, const void *data, uint32_t len, const void *context,
                          int flags);
CCI_DECLSPEC int cci_sendv(cci_connection_t *connection, const struct iovec *parts, uint32_t count,
                           const void *context, int flags);

/* ---- Remote memory access ---- */

/* Opens memory to RMA. flags says what peers may do: CCI_FLAG_READ, CCI_FLAG_WRITE, both, or 0 for nothing. */
CCI_DECLSPEC int cci_rma_register(cci_endpoint_t *endpoint, void *start, uint64_t length, int flags,
                                  cci_rma_handle_t **handle);

/* Fails the operations that still use the memory. On return nothing touches it any more. */
CCI_DECLSPEC int cci_rma_deregister(cci_endpoint_t *endpoint, cci_rma_handle_t *handle);

/*
 * Moves length bytes in the one direction that flags names, and a CCI_EVENT_SEND follows. Unless message_len is
 * 0, the peer receives the message once the bytes are in place.
 */
CCI_DECLSPEC int cci_rma(cci_connection_t *connection, const void *message, uint32_t message_len,
                         cci_rma_handle_t *local, uint64_t local_offset, cci_rma_handle_t *remote,
                         uint64_t remote_offset, uint64_t length, const void *context, int flags);

END_C_DECLS

#endif
