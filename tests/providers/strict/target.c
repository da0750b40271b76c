/* The adapter's work for peers: it holds their messages until a receive is free, and serves their reads and writes. */
#include "strict.h"

#include <sys/eventfd.h>

/* With more messages than this waiting, a sender is not answered until its message is received. */
#define MAX_WAITING_MESSAGES 1024
#define LATE_BY_US 2000

static char *answer(struct endpoint *endpoint, uint64_t link, struct header header, int error, size_t len) {
    header.kind = 0;
    header.error = error;
    return wire_queue(endpoint->wire, link, header, len);
}

static struct arrival *add_arrival(struct arrivals *list, uint64_t link, const struct header *header, size_t len) {
    struct arrival *arrival = zeroed(sizeof *arrival + len);
    arrival->link = link;
    arrival->header = *header;
    TAILQ_INSERT_TAIL(list, arrival, in_endpoint);
    return arrival;
}

static bool is_whole(const struct arrival *message) { return message->received == message->header.total; }

static struct arrival *partial_message(struct endpoint *endpoint, uint64_t link) {
    struct arrival *message;
    TAILQ_FOREACH_REVERSE(message, &endpoint->messages, arrivals, in_endpoint)
        if (message->link == link) return is_whole(message) ? NULL : message;
    return NULL;
}

static void free_message(struct endpoint *endpoint, struct arrival *message) {
    TAILQ_REMOVE(&endpoint->messages, message, in_endpoint);
    endpoint->message_count--;
    free(message);
}

void drop_partial_message(struct endpoint *endpoint, uint64_t link) {
    struct arrival *message = partial_message(endpoint, link);
    if (message) free_message(endpoint, message);
}

static void take_message_piece(struct endpoint *endpoint, uint64_t link, const struct header *header,
                               const char *bytes) {
    struct arrival *message = header->offset ? partial_message(endpoint, link)
                                             : add_arrival(&endpoint->messages, link, header, header->total);
    endpoint->message_count += !header->offset;
    memcpy(message->bytes + header->offset, bytes, header->len);
    message->received += header->len;
    if (is_whole(message)) {
        message->owes_answer = endpoint->message_count > MAX_WAITING_MESSAGES;
        raise_descriptor(endpoint->rx_queue);
    }
    if (!message->owes_answer) answer(endpoint, link, *header, 0, 0);
}

static struct arrival *next_whole(struct arrival *message) {
    while (message && !is_whole(message)) message = TAILQ_NEXT(message, in_endpoint);
    return message;
}

void match_messages(struct endpoint *endpoint) {
    struct operation *receive;
    struct arrival *message;
    while ((receive = TAILQ_FIRST(&endpoint->receives)) && (message = next_whole(TAILQ_FIRST(&endpoint->messages)))) {
        if (!(endpoint->order & FI_ORDER_SAS) && one_in_four(endpoint))
            message = next_whole(TAILQ_NEXT(message, in_endpoint)) ?: message;
        for (struct span *span = receive->spans; span < receive->spans + receive->span_count; span++)
            REQUIRE(!span->descriptor || region_of(endpoint->domain, span->descriptor),
                    "FI_MR_LOCAL: a region was closed while a receive used it");
        scatter(receive->spans, 0, message->bytes, MIN(message->received, receive->len));
        receive->error = message->received > receive->len ? FI_ETRUNC : 0;
        finish(endpoint, receive, message->received);
        if (message->owes_answer) {
            answer(endpoint, message->link, message->header, 0, 0);
            eventfd_write(endpoint->doorbell, 1);
        }
        free_message(endpoint, message);
    }
}

/* Lands, in order, the late pieces that are due by `time`. */
static uint64_t land_until(struct endpoint *endpoint, uint64_t time) {
    for (struct arrival *piece; (piece = TAILQ_FIRST(&endpoint->late_writes)); free(piece)) {
        struct span target;
        if (piece->land_time > time) return piece->land_time;
        if (remote_span(endpoint, &piece->header, &target))
            scatter(&target, piece->header.offset, piece->bytes, piece->header.len);
        TAILQ_REMOVE(&endpoint->late_writes, piece, in_endpoint);
    }
    return UINT64_MAX;
}

uint64_t land_late_writes(struct endpoint *endpoint) { return land_until(endpoint, microseconds()); }

void take_request(struct endpoint *endpoint, uint64_t link, const struct header *header, const char *bytes) {
    if (header->kind == FI_SEND) return take_message_piece(endpoint, link, header, bytes);
    require_adapter_rma(endpoint->domain, header->kind);
    struct span target;
    if (!remote_span(endpoint, header, &target)) {
        answer(endpoint, link, *header, profile.bad_key_error, 0);
    } else if (header->kind == FI_READ) {
        gather(&target, header->offset, answer(endpoint, link, *header, 0, header->len), header->len);
    } else if (header->flags & FI_DELIVERY_COMPLETE) {
        if (endpoint->order & (FI_ORDER_WAW | FI_ORDER_RMA_WAW)) land_until(endpoint, UINT64_MAX);
        scatter(&target, header->offset, bytes, header->len);
        answer(endpoint, link, *header, 0, 0);
    } else {
        struct arrival *piece = add_arrival(&endpoint->late_writes, link, header, header->len);
        piece->land_time = microseconds() + LATE_BY_US;
        memcpy(piece->bytes, bytes, header->len);
        answer(endpoint, link, *header, 0, 0);
    }
}
