/* Completion queues, event queues, and waiting for them. */
#include "strict.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

void raise_descriptor(struct completion_queue *queue) {
    if (queue->descriptor >= 0 && !queue->raised) eventfd_write(queue->descriptor, 1);
    queue->raised = true;
}

void add_completion(struct completion_queue *queue, struct fi_cq_err_entry entry) {
    REQUIRE(++queue->count <= queue->size, "a completion queue of %zu entries was overrun", queue->size);
    struct completion *completion = zeroed(sizeof *completion);
    completion->entry = entry;
    STAILQ_INSERT_TAIL(&queue->completions, completion, in_queue);
    raise_descriptor(queue);
}

/* Each format of entry is a prefix of an error entry. */
static void take_completion(struct completion_queue *queue, void *to, size_t size) {
    struct completion *first = STAILQ_FIRST(&queue->completions);
    STAILQ_REMOVE_HEAD(&queue->completions, in_queue);
    queue->count--;
    memcpy(to, &first->entry, size);
    free(first);
}

/* Progress is manual: a message meets its receive only while the program looks at the queue. */
static void make_progress(struct completion_queue *queue) {
    struct endpoint *endpoint;
    LIST_FOREACH(endpoint, &queue->domain->endpoints, in_domain)
        if (endpoint->rx_queue == queue) match_messages(endpoint);
}

static bool error_is_next(const struct completion_queue *queue) {
    return queue->count && STAILQ_FIRST(&queue->completions)->entry.err;
}

/* A test sets this to make the process's adapters fail for good. */
__attribute__((visibility("default"))) _Atomic bool strict_device_has_failed;

static ssize_t read_completions(struct fid_cq *fid, void *entries, size_t room) {
    struct completion_queue *queue = (struct completion_queue *)fid;
    LOCK(queue->domain);
    if (strict_device_has_failed) return raise_descriptor(queue), -FI_EIO;
    make_progress(queue);
    if (!queue->count) return -FI_EAGAIN;
    if (error_is_next(queue)) return -FI_EAVAIL;
    size_t count = 0;
    for (; count < room && queue->count && !error_is_next(queue); count++)
        take_completion(queue, (char *)entries + count * queue->entry_size, queue->entry_size);
    return count;
}

static ssize_t read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct completion_queue *queue = (struct completion_queue *)fid;
    LOCK(queue->domain);
    if (!error_is_next(queue)) return -FI_EAGAIN;
    take_completion(queue, entry, sizeof *entry);
    return 1;
}

static const char *describe_error(struct fid_cq *fid, int reason, const void *data, char *room, size_t len) {
    if (profile.family == CXI) return reason == REASON_STALE_KEY ? "ENTRY_NOT_FOUND" : "UNDELIVERABLE";
    return reason == REASON_STALE_KEY ? "the remote registration is invalid" : "the peer does not respond";
}

int try_wait(struct fid_fabric *fabric, struct fid **queues, int count) {
    REQUIRE(profile.waiting != HIDDEN_REFUSAL, "fi_trywait is a null pointer on this provider");
    for (int i = 0; i < count; i++) {
        if (queues[i]->fclass == FI_CLASS_EQ) {
            if (profile.family == CXI) return -FI_ENOSYS;
            continue;
        }
        struct completion_queue *queue = (struct completion_queue *)queues[i];
        if (queue->descriptor < 0) return -FI_EINVAL;
        LOCK(queue->domain);
        make_progress(queue);
        if (queue->count) return -FI_EAGAIN;
        if (profile.waiting == SOUND_DESCRIPTOR && queue->raised) {
            eventfd_read(queue->descriptor, &(eventfd_t){0});
            queue->raised = false;
        }
    }
    return 0;
}

static int give_descriptor(int descriptor, int command, void *out) {
    if (command != FI_GETWAIT || descriptor < 0) return -FI_ENOSYS;
    *(int *)out = descriptor;
    return 0;
}

static int control_completion_queue(struct fid *fid, int command, void *argument) {
    return give_descriptor(((struct completion_queue *)fid)->descriptor, command, argument);
}

static int close_completion_queue(struct fid *fid) {
    struct completion_queue *queue = (struct completion_queue *)fid;
    LOCK(queue->domain);
    REQUIRE(!queue->endpoints, "a completion queue was closed before its endpoint");
    while (queue->count) take_completion(queue, &(char){0}, 0);
    if (queue->descriptor >= 0) close(queue->descriptor);
    queue->domain->children--;
    free(queue);
    return 0;
}

int open_completion_queue(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
    static struct fi_ops generic_calls = FID_OPS(close_completion_queue, UNSUPPORTED, control_completion_queue);
    static struct fi_ops_cq calls = {
        sizeof calls, read_completions, UNSUPPORTED, read_error, UNSUPPORTED, UNSUPPORTED, UNSUPPORTED, describe_error,
    };
    static const size_t entry_sizes[] = {
        [FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
        [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };
    struct domain *domain = (struct domain *)fid;
    int descriptor = -1;
    if (attr->wait_obj != FI_WAIT_NONE && profile.waiting != HIDDEN_REFUSAL) {
        if (profile.waiting == NO_DESCRIPTOR || domain->uses_shm) return -FI_ENOSYS;
        if ((descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) return -errno;
    }
    struct completion_queue *queue = zeroed(sizeof *queue);
    queue->fid = (struct fid_cq){{FI_CLASS_CQ, context, &generic_calls}, &calls};
    queue->domain = domain;
    queue->size = MAX(attr->size ?: 1024, profile.min_cq_size);
    queue->entry_size = entry_sizes[attr->format];
    queue->descriptor = descriptor;
    STAILQ_INIT(&queue->completions);
    LOCK(domain);
    domain->children++;
    *out = &queue->fid;
    return 0;
}

/* It is always empty: the real ones carry only internal errors. */
struct event_queue {
    struct fid_eq fid;
    int descriptor;
};

static ssize_t read_event(struct fid_eq *fid, uint32_t *kind, void *entry, size_t len, uint64_t flags) {
    return -FI_EAGAIN;
}

static ssize_t read_event_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags) {
    return -FI_EAGAIN;
}

static int control_event_queue(struct fid *fid, int command, void *argument) {
    return give_descriptor(((struct event_queue *)fid)->descriptor, command, argument);
}

static int close_event_queue(struct fid *fid) {
    struct event_queue *queue = (struct event_queue *)fid;
    if (queue->descriptor >= 0) close(queue->descriptor);
    free(queue);
    return 0;
}

int open_event_queue(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out, void *context) {
    static struct fi_ops generic_calls = FID_OPS(close_event_queue, UNSUPPORTED, control_event_queue);
    static struct fi_ops_eq calls = {sizeof calls, read_event, read_event_error, UNSUPPORTED, UNSUPPORTED, UNSUPPORTED};
    if (profile.family == OPX) return -FI_ENOSYS;
    int descriptor = -1;
    if (profile.family == EFA && attr->wait_obj != FI_WAIT_NONE && (descriptor = eventfd(0, EFD_CLOEXEC)) < 0)
        return -errno;
    struct event_queue *queue = zeroed(sizeof *queue);
    *queue = (struct event_queue){{{FI_CLASS_EQ, context, &generic_calls}, &calls}, descriptor};
    *out = &queue->fid;
    return 0;
}
