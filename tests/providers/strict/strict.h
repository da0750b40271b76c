/* A libfabric provider for tests, which poses as efa, cxi, opx or verbs and aborts on any breach of their rules.
 * scripts/with-strict-provider describes it. These are its objects. A domain's lock guards all that is in it. */
#pragma once

#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "profiles.h"
#include "wire.h"

struct domain {
    struct fid_domain fid;
    pthread_mutex_t lock;
    const struct offer *offer;
    uint32_t api_version;
    uint64_t caps;
    int mr_mode;
    size_t children;
    uint64_t registrations; /* ever made */
    LIST_HEAD(, region) regions;
    LIST_HEAD(, endpoint) endpoints;
    bool uses_shm;                                /* efa */
    bool key_cache, optimized_keys, match_events; /* cxi */
};

#define HOST_MEMORY (-1)

/* Some of the program's memory. */
struct span {
    char *start;
    size_t len;
    int gpu;          /* a CUDA ordinal, or HOST_MEMORY */
    void *descriptor; /* of its region, or null; never one that was given out before */
};

struct region {
    struct fid_mr fid;
    LIST_ENTRY(region) in_domain;
    struct domain *domain;
    struct span span;
    uint64_t access, key, requested_key;
    struct endpoint *endpoint; /* under FI_MR_ENDPOINT */
    bool enabled;
    bool taken_for_host; /* verbs has lost the kind of its memory */
};

struct peer {
    uint64_t link; /* 0 once removed */
    bool has_answered;
};

struct address_vector {
    struct fid_av fid;
    struct domain *domain;
    fi_addr_t first; /* the fi_addr_t of peers[0] */
    struct peer *peers;
    size_t count, endpoints;
};

struct completion {
    STAILQ_ENTRY(completion) in_queue;
    struct fi_cq_err_entry entry;
};

struct completion_queue {
    struct fid_cq fid;
    struct domain *domain;
    STAILQ_HEAD(, completion) completions;
    size_t count, size, entry_size, endpoints;
    int descriptor; /* or -1 */
    bool raised;
};

#define MAX_SPANS 4

/* A send, receive, read or write, from its call to its completion. */
struct operation {
    TAILQ_ENTRY(operation) in_endpoint;
    uint64_t kind; /* FI_SEND, FI_RECV, FI_READ or FI_WRITE */
    uint64_t flags, id;
    void *context;
    bool silent; /* it completes only if it fails */
    struct span spans[MAX_SPANS];
    size_t span_count, len;
    size_t peer; /* an index in the address vector */
    uint64_t link, address, key;
    uint64_t start_time;
    uint64_t answer_time; /* of the last answer, or else of the call */
    size_t pieces_sent, pieces_answered;
    int error;
    bool unanswered;
    bool abandoned; /* it will never finish */
    char injected[];
};
TAILQ_HEAD(operations, operation);

/* A message that waits for a receive, or a piece of a write that has been acknowledged and has yet to land. */
struct arrival {
    TAILQ_ENTRY(arrival) in_endpoint;
    uint64_t link, land_time;
    struct header header;
    size_t received;
    bool owes_answer;
    char bytes[];
};
TAILQ_HEAD(arrivals, arrival);

struct endpoint {
    struct fid_ep fid;
    LIST_ENTRY(endpoint) in_domain;
    struct domain *domain;
    struct address_vector *peers;
    struct completion_queue *tx_queue, *rx_queue;
    uint64_t caps, op_flags, order;
    size_t tx_size, rx_size, regions;
    bool has_event_queue, enabled, stopping;
    bool may_call_cuda; /* efa */

    struct operations transmits, receives;
    struct arrivals messages, late_writes;
    size_t transmit_count, receive_count, message_count;
    uint64_t last_id;
    unsigned seed;

    struct wire *wire;
    pthread_t adapter;
    int doorbell;
};

static inline void unlock_domain(struct domain **domain) { pthread_mutex_unlock(&(*domain)->lock); }

/* Holds the domain's lock until the end of the block. */
#define LOCK(the_domain)                                                          \
    struct domain *locked __attribute__((cleanup(unlock_domain))) = (the_domain); \
    pthread_mutex_lock(&locked->lock)

/* fabric.c */
_Noreturn void breach(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : breach(__VA_ARGS__))
/* Fills a slot, of any type, in a table of calls. */
#define UNSUPPORTED ((void *)unsupported)
_Noreturn void unsupported(void);
/* The table of an object's generic calls. */
#define FID_OPS(close_call, bind_call, control_call) \
    {.size = sizeof(struct fi_ops),                  \
     .close = close_call,                            \
     .bind = bind_call,                              \
     .control = control_call,                        \
     .ops_open = UNSUPPORTED}
void *zeroed(size_t size);

/* hints.c */
int get_info(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
             struct fi_info **found);

/* queues.c */
int open_event_queue(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out, void *context);
int open_completion_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context);
int try_wait(struct fid_fabric *fabric, struct fid **queues, int count);
void add_completion(struct completion_queue *queue, struct fi_cq_err_entry entry);
void raise_descriptor(struct completion_queue *queue);

/* peers.c */
int open_address_vector(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context);
void write_address(uint64_t link, uint8_t *address);
size_t peer_index(const struct address_vector *vector, fi_addr_t address);

/* regions.c */
extern struct fi_ops_mr registration_calls;
struct region *region_of(struct domain *domain, void *descriptor);
struct span local_span(struct domain *domain, struct iovec buffer, void *descriptor, uint64_t kind, bool injected);
/* Finds the whole target of a peer's read or write. False if its key, range or right is wrong. */
bool remote_span(struct endpoint *endpoint, const struct header *header, struct span *span);

/* memory.c */
enum protection { UNMAPPED, NO_ACCESS, READ_ONLY, WRITABLE };
enum protection least_protection(const char *start, size_t len);
bool is_mapped(const char *start, size_t len);
bool processor_can_read(const char *byte);
/* How many bytes from here on lie in one chunk of a GPU's memory, or 0 if the calling thread has no context. */
size_t rest_of_chunk(const char *start);
/* Whether the driver takes SYNC_MEMOPS for a span on a GPU. */
bool set_sync_memops(const struct span *span);
void gather(const struct span *spans, size_t offset, char *to, size_t len);
void scatter(const struct span *spans, size_t offset, const char *from, size_t len);

/* map_cache.c */
void cache_mapping(const char *start, size_t len);
void check_cached_mappings(void);

/* endpoint.c */
int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context);

/* operations.c */
extern struct fi_ops_msg message_calls;
extern struct fi_ops_rma rma_calls;
void require_adapter_rma(const struct domain *domain, uint64_t kind);
/* Reports the operation, with its error if it has one, and frees it. `len` is that of a received message. */
void finish(struct endpoint *endpoint, struct operation *operation, size_t len);

/* adapter.c */
int start_adapter(struct endpoint *endpoint);
void stop_adapter(struct endpoint *endpoint);
uint64_t microseconds(void);
bool one_in_four(struct endpoint *endpoint);

/* initiator.c */
void begin(struct endpoint *endpoint, struct operation *operation);
/* Returns when it next has work that no frame will announce, or UINT64_MAX. So does land_late_writes. */
uint64_t transmit(struct endpoint *endpoint);
void take_answer(struct endpoint *endpoint, const struct header *header, const char *bytes);
void fail_transmits(struct endpoint *endpoint, uint64_t link);

/* target.c */
uint64_t land_late_writes(struct endpoint *endpoint);
void take_request(struct endpoint *endpoint, uint64_t link, const struct header *header, const char *bytes);
void match_messages(struct endpoint *endpoint);
void drop_partial_message(struct endpoint *endpoint, uint64_t link);
