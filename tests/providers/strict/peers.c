/* Addresses, and the vectors that hold them. */
#include "strict.h"

#define NAME_BYTES 6

/* An address is a wire's name and then a hash of it, so that one which was cut short or made up leads nowhere. */
void write_address(uint64_t link, uint8_t *address) {
    uint64_t hash = link;
    for (size_t i = 0; i < profile.address_size; i++) {
        hash = hash * 0x9e3779b97f4a7c15 + 1;
        address[i] = i < NAME_BYTES ? link >> 8 * i : hash >> 56;
    }
}

/* 0 if it is none of ours. */
static uint64_t read_address(const uint8_t *address) {
    uint8_t expected[profile.address_size];
    uint64_t link = 0;
    for (size_t i = 0; i < NAME_BYTES; i++) link |= (uint64_t)address[i] << 8 * i;
    write_address(link, expected);
    return link >> 40 == 127 && !memcmp(address, expected, sizeof expected) ? link : 0;
}

size_t peer_index(const struct address_vector *vector, fi_addr_t address) {
    size_t index = address - vector->first;
    REQUIRE(index < vector->count && vector->peers[index].link, "peer %#lx is not in the address vector", address);
    return index;
}

/* A peer that is already there keeps its place, and one removal takes it out. */
static size_t add_peer(struct address_vector *vector, uint64_t link) {
    for (size_t i = 0; i < vector->count; i++)
        if (vector->peers[i].link == link) return i;
    vector->peers = realloc(vector->peers, (vector->count + 1) * sizeof *vector->peers);
    REQUIRE(vector->peers, "no memory for a peer");
    vector->peers[vector->count] = (struct peer){.link = link};
    return vector->count++;
}

static int insert_peers(struct fid_av *fid, const void *addresses, size_t count, fi_addr_t *out, uint64_t flags,
                        void *context) {
    struct address_vector *vector = (struct address_vector *)fid;
    int inserted = 0;
    LOCK(vector->domain);
    for (size_t i = 0; i < count; i++) {
        uint64_t link = read_address((const uint8_t *)addresses + i * profile.address_size);
        fi_addr_t address = link ? vector->first + add_peer(vector, link) : FI_ADDR_NOTAVAIL;
        if (out) out[i] = address;
        inserted += link != 0;
    }
    return inserted;
}

static int remove_peers(struct fid_av *fid, fi_addr_t *addresses, size_t count, uint64_t flags) {
    struct address_vector *vector = (struct address_vector *)fid;
    if (profile.family == OPX) return 0;
    LOCK(vector->domain);
    for (size_t i = 0; i < count; i++) {
        size_t index = peer_index(vector, addresses[i]);
        struct endpoint *endpoint;
        struct operation *operation;
        LIST_FOREACH(endpoint, &vector->domain->endpoints, in_domain) {
            if (profile.family != EFA || endpoint->peers != vector) continue;
            TAILQ_FOREACH(operation, &endpoint->transmits, in_endpoint)
                REQUIRE(operation->peer != index || operation->silent,
                        "a peer was removed with an operation under way, which efa would never complete");
        }
        vector->peers[index].link = 0;
    }
    return 0;
}

static int close_address_vector(struct fid *fid) {
    struct address_vector *vector = (struct address_vector *)fid;
    LOCK(vector->domain);
    REQUIRE(!vector->endpoints, "an address vector was closed before its endpoint");
    vector->domain->children--;
    free(vector->peers);
    free(vector);
    return 0;
}

int open_address_vector(struct fid_domain *fid, struct fi_av_attr *attr, struct fid_av **out, void *context) {
    static struct fi_ops generic_calls = FID_OPS(close_address_vector, UNSUPPORTED, UNSUPPORTED);
    static struct fi_ops_av calls = {
        sizeof calls, insert_peers, UNSUPPORTED, UNSUPPORTED, remove_peers, UNSUPPORTED, UNSUPPORTED, UNSUPPORTED,
    };
    struct address_vector *vector = zeroed(sizeof *vector);
    vector->fid = (struct fid_av){{FI_CLASS_AV, context, &generic_calls}, &calls};
    vector->domain = (struct domain *)fid;
    /* A map's values are not small numbers. */
    vector->first = (attr->type ?: vector->domain->offer->av_type) == FI_AV_MAP ? 0x5a5a00000000 : 0;
    LOCK(vector->domain);
    vector->domain->children++;
    *out = &vector->fid;
    return 0;
}
