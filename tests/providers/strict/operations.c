/* Checks each operation as it is posted, and reports it when it ends. */
#include "strict.h"

#define SCRIBBLE 0xc7
/* opx publishes no limit, but keeps only so many packets for a peer that does not answer. */
#define OPX_PACKETS_PER_PEER 256

static bool owns_contexts(const struct endpoint *endpoint) { return endpoint->domain->offer->mode & FI_CONTEXT2; }

static void take_context(struct endpoint *endpoint, void *context) {
    REQUIRE(context, "FI_CONTEXT2: an operation has no context");
    struct operation *other;
    TAILQ_FOREACH(other, &endpoint->transmits, in_endpoint)
        REQUIRE(other->context != context, "FI_CONTEXT2: a context is already in use by a transmit");
    TAILQ_FOREACH(other, &endpoint->receives, in_endpoint)
        REQUIRE(other->context != context, "FI_CONTEXT2: a context is already in use by a receive");
    memset(context, SCRIBBLE, sizeof(struct fi_context2));
}

static void check_context(const uint8_t *context) {
    for (size_t i = 0; i < sizeof(struct fi_context2); i++)
        REQUIRE(context[i] == SCRIBBLE, "FI_CONTEXT2: a context was changed while its operation was under way");
}

void finish(struct endpoint *endpoint, struct operation *operation, size_t len) {
    bool receive = operation->kind == FI_RECV;
    if (owns_contexts(endpoint) && !operation->silent) check_context(operation->context);
    struct fi_cq_err_entry entry = {
        .op_context = operation->context,
        .flags = operation->kind | (operation->kind & (FI_SEND | FI_RECV) ? FI_MSG : FI_RMA),
        .len = MIN(len, operation->len),
        .olen = len - MIN(len, operation->len),
        .err = operation->error,
        .prov_errno = operation->error == profile.bad_key_error && !operation->unanswered ? REASON_STALE_KEY : REASON_OTHER,
    };
    if (!operation->silent || operation->error)
        add_completion(receive ? endpoint->rx_queue : endpoint->tx_queue, entry);
    TAILQ_REMOVE(receive ? &endpoint->receives : &endpoint->transmits, operation, in_endpoint);
    --*(receive ? &endpoint->receive_count : &endpoint->transmit_count);
    free(operation);
}

void require_adapter_rma(const struct domain *domain, uint64_t kind) {
    REQUIRE(profile.device_rma & kind, "a %s would be done by software, which neither stops nor fails as it must",
            kind == FI_READ ? "read" : "write");
    REQUIRE(!domain->uses_shm, "RMA on one host would go through shm: ask for FI_REMOTE_COMM without FI_LOCAL_COMM");
}

static bool is_full(const struct endpoint *endpoint, size_t peer) {
    size_t count = 0;
    struct operation *operation;
    if (profile.family != OPX) return endpoint->transmit_count >= endpoint->tx_size;
    TAILQ_FOREACH(operation, &endpoint->transmits, in_endpoint) count += operation->peer == peer;
    return count >= MIN(endpoint->tx_size, OPX_PACKETS_PER_PEER);
}

/* Checks all but the buffers, and returns their total length. */
static size_t check_call(const struct endpoint *endpoint, uint64_t kind, const struct fi_msg_rma *call,
                         uint64_t flags) {
    const struct offer *offer = endpoint->domain->offer;
    bool rma = kind & (FI_READ | FI_WRITE);
    uint64_t allowed =
        FI_MORE | (kind == FI_RECV ? FI_COMPLETION : offer->op_flags & ~(kind == FI_READ ? FI_INJECT : 0));
    REQUIRE(endpoint->enabled, "an operation was posted before its endpoint was enabled");
    REQUIRE(endpoint->caps & kind, "the endpoint lacks the capability %s", fi_tostr(&kind, FI_TYPE_CAPS));
    REQUIRE(!(flags & ~allowed), "operation flags %#lx are not supported", flags & ~allowed);
    REQUIRE(call->iov_count <= offer->iov_limit, "%zu buffers are more than iov_limit", call->iov_count);
    size_t len = 0;
    for (size_t i = 0; i < call->iov_count; i++) len += call->msg_iov[i].iov_len;
    REQUIRE(!(flags & FI_INJECT) || len <= offer->inject_size, "%zu bytes are more than inject_size", len);
    REQUIRE(kind == FI_RECV || len <= (rma ? offer->max_rma : offer->max_message),
            "%zu bytes are more than the largest %s", len, rma ? "RMA" : "message");
    if (rma) {
        require_adapter_rma(endpoint->domain, kind);
        REQUIRE(call->rma_iov_count == 1, "%zu remote ranges, where rma_iov_limit is 1", call->rma_iov_count);
        REQUIRE(call->rma_iov->len == len, "the local and remote lengths differ");
        REQUIRE(call->rma_iov->key != FI_KEY_NOTAVAIL, "FI_MR_ENDPOINT: a key was read before its region was enabled");
    }
    return len;
}

static ssize_t post(struct fid_ep *fid, uint64_t kind, const struct fi_msg_rma *call, uint64_t flags, bool silent) {
    struct endpoint *endpoint = (struct endpoint *)fid;
    LOCK(endpoint->domain);
    size_t len = check_call(endpoint, kind, call, flags), peer = 0;
    if (kind == FI_RECV)
        REQUIRE(endpoint->receive_count < endpoint->rx_size, "more receives were posted than rx_attr->size");
    else if (is_full(endpoint, peer = peer_index(endpoint->peers, call->addr)))
        return -FI_EAGAIN;

    bool injected = flags & FI_INJECT;
    struct operation *operation = zeroed(sizeof *operation + (injected ? len : 0));
    *operation = (struct operation){
        .kind = kind,
        .flags = flags,
        .context = call->context,
        .silent = silent,
        .span_count = call->iov_count,
        .len = len,
        .peer = peer,
        .address = call->rma_iov ? call->rma_iov->addr : 0,
        .key = call->rma_iov ? call->rma_iov->key : 0,
    };
    for (size_t i = 0; i < call->iov_count; i++)
        operation->spans[i] =
            local_span(endpoint->domain, call->msg_iov[i], call->desc ? call->desc[i] : NULL, kind, injected);
    for (struct span *span = operation->spans; span < operation->spans + call->iov_count; span++) {
        if (span->gpu == HOST_MEMORY) continue;
        REQUIRE(kind != FI_WRITE || len > endpoint->domain->offer->inject_size ||
                    !region_of(endpoint->domain, span->descriptor)->taken_for_host,
                "verbs would have the processor copy a short write from a GPU: a segmentation fault");
        if (endpoint->may_call_cuda && !set_sync_memops(span)) return free(operation), -FI_EINVAL;
    }
    if (injected) {
        gather(operation->spans, 0, operation->injected, len);
        operation->spans[0] = (struct span){operation->injected, len, HOST_MEMORY, NULL};
        operation->span_count = 1;
    }
    if (owns_contexts(endpoint) && !silent) take_context(endpoint, call->context);
    if (kind == FI_RECV) {
        TAILQ_INSERT_TAIL(&endpoint->receives, operation, in_endpoint);
        endpoint->receive_count++;
    } else {
        begin(endpoint, operation);
    }
    return 0;
}

/* The rest are libfabric's many ways to spell that call. */

static uint64_t default_flags(struct fid_ep *fid) { return ((struct endpoint *)fid)->op_flags; }

static ssize_t post_message(struct fid_ep *fid, uint64_t kind, const struct fi_msg *m, uint64_t flags, bool silent) {
    struct fi_msg_rma call = {m->msg_iov, m->desc, m->iov_count, m->addr, NULL, 0, m->context, 0};
    return post(fid, kind, &call, flags, silent);
}

static ssize_t recvmsg_call(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags) {
    return post_message(fid, FI_RECV, message, flags, false);
}

static ssize_t recvv_call(struct fid_ep *fid, const struct iovec *buffers, void **descriptors, size_t count,
                          fi_addr_t peer, void *context) {
    return recvmsg_call(fid, &(struct fi_msg){buffers, descriptors, count, peer, context, 0}, 0);
}

static ssize_t recv_call(struct fid_ep *fid, void *start, size_t len, void *descriptor, fi_addr_t peer, void *context) {
    return recvv_call(fid, &(struct iovec){start, len}, &descriptor, 1, peer, context);
}

static ssize_t sendmsg_call(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags) {
    return post_message(fid, FI_SEND, message, flags, false);
}

static ssize_t sendv_call(struct fid_ep *fid, const struct iovec *buffers, void **descriptors, size_t count,
                          fi_addr_t peer, void *context) {
    return sendmsg_call(fid, &(struct fi_msg){buffers, descriptors, count, peer, context, 0}, default_flags(fid));
}

static ssize_t send_call(struct fid_ep *fid, const void *start, size_t len, void *descriptor, fi_addr_t peer,
                         void *context) {
    return sendv_call(fid, &(struct iovec){(void *)start, len}, &descriptor, 1, peer, context);
}

static ssize_t inject_call(struct fid_ep *fid, const void *start, size_t len, fi_addr_t peer) {
    struct fi_msg message = {&(struct iovec){(void *)start, len}, NULL, 1, peer, NULL, 0};
    return post_message(fid, FI_SEND, &message, FI_INJECT, true);
}

static ssize_t readmsg_call(struct fid_ep *fid, const struct fi_msg_rma *call, uint64_t flags) {
    return post(fid, FI_READ, call, flags, false);
}

static ssize_t writemsg_call(struct fid_ep *fid, const struct fi_msg_rma *call, uint64_t flags) {
    return post(fid, FI_WRITE, call, flags, false);
}

static ssize_t read_call(struct fid_ep *fid, void *start, size_t len, void *descriptor, fi_addr_t peer,
                         uint64_t address, uint64_t key, void *context) {
    struct fi_rma_iov remote = {address, len, key};
    struct fi_msg_rma call = {&(struct iovec){start, len}, &descriptor, 1, peer, &remote, 1, context, 0};
    return readmsg_call(fid, &call, default_flags(fid) & ~FI_INJECT);
}

static ssize_t write_call(struct fid_ep *fid, const void *start, size_t len, void *descriptor, fi_addr_t peer,
                          uint64_t address, uint64_t key, void *context) {
    struct fi_rma_iov remote = {address, len, key};
    struct fi_msg_rma call = {&(struct iovec){(void *)start, len}, &descriptor, 1, peer, &remote, 1, context, 0};
    return writemsg_call(fid, &call, default_flags(fid));
}

struct fi_ops_msg message_calls = {
    sizeof message_calls, recv_call,    recvv_call,  recvmsg_call, send_call,
    sendv_call,           sendmsg_call, inject_call, UNSUPPORTED,  UNSUPPORTED,
};

struct fi_ops_rma rma_calls = {
    sizeof rma_calls, read_call,     UNSUPPORTED, readmsg_call, write_call,
    UNSUPPORTED,      writemsg_call, UNSUPPORTED, UNSUPPORTED,  UNSUPPORTED,
};
