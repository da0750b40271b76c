/* The adapter's work for our own sends, reads and writes: it sends their pieces and takes the answers. */
#include "strict.h"

#include <sys/eventfd.h>

/* How many pieces of one read or write may be unanswered. */
#define WINDOW 4
#define HOLD_BACK_US 500
/* A real adapter finishes or fails every read and write, whatever the peer's program does. Ours stops with its
 * process, so the best that we can do is to fail one that has had no answer for this long. */
#define UNANSWERED_US 4000000

static size_t piece_count(const struct operation *operation) { return MAX(1, howmany(operation->len, PIECE_SIZE)); }

static bool writes_in_order(const struct endpoint *endpoint) {
    return endpoint->order & (FI_ORDER_WAW | FI_ORDER_RMA_WAW);
}

/* Fails an operation whose own region has been closed. cxi maps the buffer for itself, and so carries on. */
static void check_local_regions(struct endpoint *endpoint, struct operation *operation) {
    for (size_t i = 0; i < operation->span_count && profile.family != CXI; i++) {
        void *descriptor = operation->spans[i].descriptor;
        if (!descriptor || region_of(endpoint->domain, descriptor)) continue;
        REQUIRE(operation->kind != FI_SEND, "FI_MR_LOCAL: a region was closed while a send used it");
        operation->error = profile.bad_key_error;
    }
}

static void send_pieces(struct endpoint *endpoint, struct operation *operation) {
    /* Unless an order was promised, RMA goes from its last piece to its first, and among other operations' pieces. */
    bool in_order = operation->kind == FI_SEND || (operation->kind == FI_WRITE && writes_in_order(endpoint));
    size_t count = piece_count(operation);
    while (operation->pieces_sent < count &&
           (in_order || operation->pieces_sent - operation->pieces_answered < WINDOW)) {
        check_local_regions(endpoint, operation);
        if (operation->error) return;
        size_t offset = PIECE_SIZE * (in_order ? operation->pieces_sent : count - 1 - operation->pieces_sent);
        struct header header = {
            .kind = operation->kind,
            .id = operation->id,
            .flags = operation->flags,
            .address = operation->address,
            .key = operation->key,
            .total = operation->len,
            .offset = offset,
            .len = MIN(PIECE_SIZE, operation->len - offset),
        };
        size_t carried = operation->kind == FI_READ ? 0 : header.len;
        gather(operation->spans, offset, wire_queue(endpoint->wire, operation->link, header, carried), carried);
        operation->pieces_sent++;
    }
}

void begin(struct endpoint *endpoint, struct operation *operation) {
    operation->id = ++endpoint->last_id;
    operation->link = endpoint->peers->peers[operation->peer].link;
    if (operation->kind != FI_SEND && !writes_in_order(endpoint) && one_in_four(endpoint))
        operation->start_time = microseconds() + HOLD_BACK_US;
    operation->answer_time = microseconds();
    TAILQ_INSERT_TAIL(&endpoint->transmits, operation, in_endpoint);
    endpoint->transmit_count++;
    /* An injected message must not wait for the thread, as the process may be about to end. */
    if (operation->silent) {
        transmit(endpoint);
        wire_flush(endpoint->wire);
    }
    eventfd_write(endpoint->doorbell, 1);
}

uint64_t transmit(struct endpoint *endpoint) {
    uint64_t now = microseconds(), next_start = UINT64_MAX;
    for (struct operation *operation = TAILQ_FIRST(&endpoint->transmits), *next; operation; operation = next) {
        next = TAILQ_NEXT(operation, in_endpoint);
        if (operation->abandoned || (endpoint->stopping && operation->kind != FI_SEND)) continue;
        if (operation->start_time > now) {
            next_start = MIN(next_start, operation->start_time);
            continue;
        }
        if (operation->kind != FI_SEND && now > operation->answer_time + UNANSWERED_US) {
            operation->error = profile.bad_key_error;
            operation->unanswered = true;
            finish(endpoint, operation, 0);
            continue;
        }
        send_pieces(endpoint, operation);
        if (operation->error && operation->pieces_answered == operation->pieces_sent) finish(endpoint, operation, 0);
    }
    return next_start;
}

void take_answer(struct endpoint *endpoint, const struct header *header, const char *bytes) {
    struct operation *operation;
    TAILQ_FOREACH(operation, &endpoint->transmits, in_endpoint)
        if (operation->id == header->id) break;
    if (!operation) return;
    endpoint->peers->peers[operation->peer].has_answered = true;
    operation->answer_time = microseconds();
    operation->error = operation->error ?: header->error;
    if (operation->kind == FI_READ) {
        check_local_regions(endpoint, operation);
        if (!operation->error) scatter(operation->spans, header->offset, bytes, header->len);
    }
    if (++operation->pieces_answered == piece_count(operation)) finish(endpoint, operation, 0);
}

void fail_transmits(struct endpoint *endpoint, uint64_t link) {
    for (struct operation *operation = TAILQ_FIRST(&endpoint->transmits), *next; operation; operation = next) {
        next = TAILQ_NEXT(operation, in_endpoint);
        if (operation->link != link) continue;
        operation->error = profile.dead_peer_error;
        operation->abandoned = !operation->error;
        if (operation->error) finish(endpoint, operation, 0);
    }
}
