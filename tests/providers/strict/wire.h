/* Carries frames between endpoints, reliably and in order, over libfabric's own tcp provider on loopback. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PIECE_SIZE 65536

/* Every piece of an operation is a frame, and gets one in answer. */
struct header {
    uint64_t kind; /* the operation's, or 0 in an answer */
    uint64_t id, flags;
    uint64_t address, key, total; /* of the whole operation */
    uint64_t offset, len;         /* of the piece */
    int64_t error;
};

/* A link is named by a number. For one that we dial, that is the other wire's name, which has 48 bits. */
struct wire_owner {
    void *self;
    void (*received)(void *self, uint64_t link, const struct header *header, const char *bytes);
    void (*lost)(void *self, uint64_t link);
};

struct wire;

int wire_open(struct wire_owner owner, struct wire **out);
void wire_close(struct wire *wire);
uint64_t wire_name(const struct wire *wire);

/* Queues a frame, dialling if need be, and returns room for its `len` bytes. They must be filled in before the
 * next wire_flush or wire_progress. Null if the link was the other side's, and has gone. */
char *wire_queue(struct wire *wire, uint64_t link, struct header header, size_t len);
void wire_flush(struct wire *wire);

/* Calls the owner for all that has happened. */
void wire_progress(struct wire *wire);

/* Whether the caller may sleep until one of the two descriptors is readable. */
bool wire_may_sleep(struct wire *wire, int descriptors[2]);
