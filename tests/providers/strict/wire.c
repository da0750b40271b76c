/* The wire: one listener, and a connection for each direction between two endpoints. */
#include "strict.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/random.h>
#include <unistd.h>

#define ACCEPTED (1ULL << 63)
#define API_VERSION FI_VERSION(1, 17)

struct frame {
    struct link *link;
    TAILQ_ENTRY(frame) in_link;
    size_t len;
    struct header header;
    char bytes[];
};
TAILQ_HEAD(frames, frame);

struct link {
    LIST_ENTRY(link) in_wire;
    uint64_t name;
    struct fid_ep *endpoint;
    bool connected, lost;
    struct frames queued, posted;
    struct frame *inbox;
};

struct wire {
    struct wire_owner owner;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *events;
    struct fid_cq *completions;
    struct fid_pep *listener;
    struct sockaddr_in address;
    int event_descriptor, completion_descriptor, listening_socket;
    uint64_t accepted;
    LIST_HEAD(, link) links;
};

static void close_object(void *object) {
    if (object) fi_close(object);
}

/* The provider's listening socket is inherited by children, in which it would outlive us and hide our death. */
static int claim_listening_socket(const struct sockaddr_in *address) {
    for (int descriptor = 0; descriptor < getdtablesize(); descriptor++) {
        struct sockaddr_in found;
        socklen_t len = sizeof found;
        if (getsockname(descriptor, (struct sockaddr *)&found, &len) || memcmp(&found, address, sizeof found)) continue;
        fcntl(descriptor, F_SETFD, FD_CLOEXEC);
        return descriptor;
    }
    return -1;
}

/* Each wire has a loopback address of its own, so that a stale name does not lead to a later one. */
static int find_tcp(struct fi_info **info) {
    uint32_t host = 0;
    if (getrandom(&host, 3, 0) != 3) return -errno;
    struct fi_info *hints = fi_allocinfo();
    struct sockaddr_in *source = zeroed(sizeof *source);
    *source = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(0x7f010000 + host % 0xfe0000)};
    hints->caps = FI_MSG;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->src_addr = source;
    hints->src_addrlen = sizeof *source;
    hints->ep_attr->type = FI_EP_MSG;
    hints->tx_attr->op_flags = FI_INJECT_COMPLETE;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->fabric_attr->prov_name = strdup("tcp");
    int status = fi_getinfo(API_VERSION, NULL, NULL, 0, hints, info);
    fi_freeinfo(hints);
    return status;
}

int wire_open(struct wire_owner owner, struct wire **out) {
    struct wire *wire = zeroed(sizeof *wire);
    struct fi_eq_attr events = {.wait_obj = FI_WAIT_FD};
    struct fi_cq_attr completions = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    size_t len = sizeof wire->address;
    int status;
    wire->owner = owner;
    wire->listening_socket = -1;
    if ((status = find_tcp(&wire->info)) || (status = fi_fabric(wire->info->fabric_attr, &wire->fabric, NULL)) ||
        (status = fi_eq_open(wire->fabric, &events, &wire->events, NULL)) ||
        (status = fi_domain(wire->fabric, wire->info, &wire->domain, NULL)) ||
        (status = fi_cq_open(wire->domain, &completions, &wire->completions, NULL)) ||
        (status = fi_control(&wire->events->fid, FI_GETWAIT, &wire->event_descriptor)) ||
        (status = fi_control(&wire->completions->fid, FI_GETWAIT, &wire->completion_descriptor)) ||
        (status = fi_passive_ep(wire->fabric, wire->info, &wire->listener, NULL)) ||
        (status = fi_pep_bind(wire->listener, &wire->events->fid, 0)) || (status = fi_listen(wire->listener)) ||
        (status = fi_getname(&wire->listener->fid, &wire->address, &len))) {
        wire_close(wire);
        return status;
    }
    wire->listening_socket = claim_listening_socket(&wire->address);
    *out = wire;
    return 0;
}

uint64_t wire_name(const struct wire *wire) {
    return (uint64_t)ntohl(wire->address.sin_addr.s_addr) << 16 | ntohs(wire->address.sin_port);
}

static void post_receive(struct link *link) {
    size_t room = sizeof(struct header) + PIECE_SIZE;
    if (!link->lost && fi_recv(link->endpoint, &link->inbox->header, room, NULL, 0, link->inbox)) link->lost = true;
}

static struct link *add_link(struct wire *wire, uint64_t name, struct fi_info *info) {
    struct link *link = zeroed(sizeof *link);
    link->name = name;
    link->inbox = zeroed(sizeof *link->inbox + PIECE_SIZE);
    link->inbox->link = link;
    TAILQ_INIT(&link->queued);
    TAILQ_INIT(&link->posted);
    LIST_INSERT_HEAD(&wire->links, link, in_wire);
    link->lost = fi_endpoint(wire->domain, info, &link->endpoint, link) ||
                 fi_ep_bind(link->endpoint, &wire->events->fid, 0) ||
                 fi_ep_bind(link->endpoint, &wire->completions->fid, FI_SEND | FI_RECV) || fi_enable(link->endpoint);
    post_receive(link);
    return link;
}

static struct link *dial(struct wire *wire, uint64_t name) {
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(name), .sin_addr.s_addr = htonl(name >> 16)};
    struct link *link = add_link(wire, name, wire->info);
    if (!link->lost && fi_connect(link->endpoint, &to, NULL, 0)) link->lost = true;
    return link;
}

char *wire_queue(struct wire *wire, uint64_t name, struct header header, size_t len) {
    struct link *link;
    LIST_FOREACH(link, &wire->links, in_wire)
        if (link->name == name) break;
    if (!link && name & ACCEPTED) return NULL;
    if (!link) link = dial(wire, name);
    struct frame *frame = zeroed(sizeof *frame + len);
    *frame = (struct frame){.link = link, .len = sizeof header + len, .header = header};
    TAILQ_INSERT_TAIL(&link->queued, frame, in_link);
    return frame->bytes;
}

void wire_flush(struct wire *wire) {
    struct link *link;
    struct frame *frame;
    LIST_FOREACH(link, &wire->links, in_wire) {
        while (link->connected && !link->lost && (frame = TAILQ_FIRST(&link->queued))) {
            ssize_t status = fi_send(link->endpoint, &frame->header, frame->len, NULL, 0, frame);
            link->lost = status && status != -FI_EAGAIN;
            if (status) break;
            TAILQ_REMOVE(&link->queued, frame, in_link);
            TAILQ_INSERT_TAIL(&link->posted, frame, in_link);
        }
    }
}

static struct link *link_of(struct wire *wire, struct fid *endpoint) {
    struct link *link;
    LIST_FOREACH(link, &wire->links, in_wire)
        if ((struct fid *)link->endpoint == endpoint) break;
    return link;
}

static void read_events(struct wire *wire) {
    for (;;) {
        struct fi_eq_cm_entry entry = {0};
        struct fi_eq_err_entry failure = {0};
        uint32_t kind = 0;
        errno = 0; /* tcp judges a closed socket by it */
        ssize_t status = fi_eq_read(wire->events, &kind, &entry, sizeof entry, 0);
        if (status == -FI_EAVAIL && fi_eq_readerr(wire->events, &failure, 0) > 0) {
            kind = FI_SHUTDOWN;
            entry.fid = failure.fid;
        } else if (status < 0) {
            return;
        }
        struct link *link;
        if (kind == FI_CONNREQ) {
            link = add_link(wire, ACCEPTED | ++wire->accepted, entry.info);
            if (!link->lost && fi_accept(link->endpoint, NULL, 0)) link->lost = true;
            fi_freeinfo(entry.info);
        } else if ((link = link_of(wire, entry.fid))) {
            link->connected |= kind == FI_CONNECTED;
            link->lost |= kind == FI_SHUTDOWN;
        }
    }
}

/* False if there was none. */
static bool read_completion(struct wire *wire) {
    struct fi_cq_msg_entry entry;
    struct fi_cq_err_entry failure[2] = {0}; /* later versions' are longer */
    ssize_t status = fi_cq_read(wire->completions, &entry, 1);
    if (status == -FI_EAVAIL && fi_cq_readerr(wire->completions, failure, 0) > 0) {
        if (failure->op_context) ((struct frame *)failure->op_context)->link->lost = true;
        return true;
    }
    if (status != 1) return false;
    struct frame *frame = entry.op_context;
    if (frame == frame->link->inbox) {
        wire->owner.received(wire->owner.self, frame->link->name, &frame->header, frame->bytes);
        post_receive(frame->link);
    } else {
        TAILQ_REMOVE(&frame->link->posted, frame, in_link);
        free(frame);
    }
    return true;
}

static void close_link(struct link *link) {
    if (link->connected) fi_shutdown(link->endpoint, 0);
    close_object(link->endpoint);
    link->endpoint = NULL;
}

static void free_link(struct link *link) {
    TAILQ_CONCAT(&link->queued, &link->posted, in_link);
    for (struct frame *frame; (frame = TAILQ_FIRST(&link->queued)); free(frame))
        TAILQ_REMOVE(&link->queued, frame, in_link);
    LIST_REMOVE(link, in_wire);
    free(link->inbox);
    free(link);
}

void wire_progress(struct wire *wire) {
    read_events(wire);
    while (read_completion(wire)) {
    }
    for (struct link *link = LIST_FIRST(&wire->links), *next; link; link = next) {
        next = LIST_NEXT(link, in_wire);
        if (!link->lost) continue;
        close_link(link);
        /* The queues may still name it. */
        while (read_completion(wire)) {
        }
        read_events(wire);
        wire->owner.lost(wire->owner.self, link->name);
        free_link(link);
    }
}

bool wire_may_sleep(struct wire *wire, int descriptors[2]) {
    struct fid *queues[] = {&wire->events->fid, &wire->completions->fid};
    struct link *link;
    descriptors[0] = wire->event_descriptor;
    descriptors[1] = wire->completion_descriptor;
    LIST_FOREACH(link, &wire->links, in_wire)
        if (link->lost) return false;
    errno = 0;
    return !fi_trywait(wire->fabric, queues, 2);
}

void wire_close(struct wire *wire) {
    struct link *link;
    LIST_FOREACH(link, &wire->links, in_wire) close_link(link);
    if (wire->listening_socket >= 0) shutdown(wire->listening_socket, SHUT_RDWR);
    close_object(wire->listener);
    close_object(wire->completions);
    close_object(wire->domain);
    close_object(wire->events);
    close_object(wire->fabric);
    while ((link = LIST_FIRST(&wire->links))) free_link(link);
    fi_freeinfo(wire->info);
    free(wire);
}
