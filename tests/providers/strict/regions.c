/* Registrations, and the checks of each registration mode. */
#include "strict.h"

#define REMOTE_RIGHTS (FI_REMOTE_READ | FI_REMOTE_WRITE)

struct region *region_of(struct domain *domain, void *descriptor) {
    struct region *region;
    LIST_FOREACH(region, &domain->regions, in_domain)
        if (region->span.descriptor == descriptor) break;
    return region;
}

static struct region *region_with_key(struct domain *domain, uint64_t key) {
    struct region *region;
    LIST_FOREACH(region, &domain->regions, in_domain)
        if (region->key == key) break;
    return region;
}

static bool covers(uint64_t start, uint64_t len, uint64_t part, uint64_t part_len) {
    return part >= start && part_len <= len && part - start <= len - part_len;
}

struct span local_span(struct domain *domain, struct iovec buffer, void *descriptor, uint64_t kind, bool injected) {
    struct span span = {buffer.iov_base, buffer.iov_len, HOST_MEMORY, descriptor};
    if (!span.len) return (struct span){.gpu = HOST_MEMORY};
    if (descriptor) {
        struct region *region = region_of(domain, descriptor);
        REQUIRE(region, "a descriptor is not that of an open region of this domain");
        REQUIRE(region->enabled, "FI_MR_ENDPOINT: a region was used before it was enabled");
        REQUIRE(covers((uintptr_t)region->span.start, region->span.len, (uintptr_t)span.start, span.len),
                "FI_MR_LOCAL: a descriptor does not cover its buffer");
        REQUIRE(region->access & kind, "FI_MR_LOCAL: a descriptor lacks the right to %s",
                fi_tostr(&kind, FI_TYPE_CAPS));
        span.gpu = region->span.gpu;
    } else {
        REQUIRE(injected || !(domain->mr_mode & FI_MR_LOCAL), "FI_MR_LOCAL: a buffer has no descriptor");
        REQUIRE(!profile.device_memory || processor_can_read(span.start),
                "FI_MR_HMEM: device memory has no descriptor");
    }
    return span;
}

bool remote_span(struct endpoint *endpoint, const struct header *header, struct span *span) {
    struct domain *domain = endpoint->domain;
    struct region *region = region_with_key(domain, header->key);
    if (!region) {
        LIST_FOREACH(region, &domain->regions, in_domain)
            REQUIRE(!header->key || region->requested_key != header->key,
                    "FI_MR_PROV_KEY: a peer used the key that was requested, not the one that was given");
        return false;
    }
    uint64_t start = (uintptr_t)region->span.start, len = region->span.len;
    bool virtual = domain->mr_mode & FI_MR_VIRT_ADDR;
    uint64_t base = virtual ? start : 0, other_base = virtual ? 0 : start;
    if (!covers(base, len, header->address, header->total)) {
        REQUIRE(!covers(other_base, len, header->address, header->total), "FI_MR_VIRT_ADDR is %s, but a peer used %s",
                virtual ? "set" : "clear", virtual ? "an offset" : "a virtual address");
        return false;
    }
    uint64_t rights = region->access;
    /* efa lets peers read whatever may be sent, for its own long messages. */
    if (profile.family == EFA && rights & FI_SEND) rights |= FI_REMOTE_READ;
    *span = (struct span){region->span.start + (header->address - base), header->total, region->span.gpu, NULL};
    return region->enabled && (!region->endpoint || region->endpoint == endpoint) &&
           rights & (header->kind == FI_READ ? FI_REMOTE_READ : FI_REMOTE_WRITE);
}

/* efa holds back RMA, with a pointer to the descriptor, until it has heard from the peer. */
static void require_no_held_operation(const struct region *region) {
    struct endpoint *endpoint;
    struct operation *operation;
    LIST_FOREACH(endpoint, &region->domain->endpoints, in_domain)
        TAILQ_FOREACH(operation, &endpoint->transmits, in_endpoint)
            for (size_t i = 0; i < operation->span_count; i++)
                REQUIRE(operation->spans[i].descriptor != region->span.descriptor ||
                            endpoint->peers->peers[operation->peer].has_answered,
                        "a region was closed under an operation that awaits efa's handshake: a use after free");
}

static int close_region(struct fid *fid) {
    struct region *region = (struct region *)fid;
    struct domain *domain = region->domain;
    LOCK(domain);
    REQUIRE(!(domain->mr_mode & FI_MR_ALLOCATED) || region->span.gpu != HOST_MEMORY ||
                is_mapped(region->span.start, region->span.len),
            "FI_MR_ALLOCATED: memory was unmapped before its region was closed");
    if (profile.family == EFA) require_no_held_operation(region);
    if (region->endpoint) region->endpoint->regions--;
    LIST_REMOVE(region, in_domain);
    domain->children--;
    free(region);
    return 0;
}

static int bind_region(struct fid *fid, struct fid *other, uint64_t flags) {
    struct region *region = (struct region *)fid;
    struct endpoint *endpoint = (struct endpoint *)other;
    LOCK(region->domain);
    REQUIRE(region->domain->mr_mode & FI_MR_ENDPOINT, "a region was bound, though FI_MR_ENDPOINT is clear");
    REQUIRE(
        other->fclass == FI_CLASS_EP && endpoint->domain == region->domain && endpoint->enabled && !region->endpoint,
        "FI_MR_ENDPOINT: a region is bound once, to an enabled endpoint of its domain");
    region->endpoint = endpoint;
    endpoint->regions++;
    return 0;
}

static int control_region(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    struct domain *domain = region->domain;
    if (command != FI_ENABLE || !(domain->mr_mode & FI_MR_ENDPOINT)) return -FI_ENOSYS;
    LOCK(domain);
    REQUIRE(region->endpoint, "FI_MR_ENDPOINT: a region was enabled before it was bound");
    if (region->access & REMOTE_RIGHTS) {
        REQUIRE(!domain->key_cache || domain->match_events,
                "cxi's key cache is on, so peers would reach a region beyond its bounds, and after its close");
        REQUIRE(!domain->optimized_keys, "cxi's optimized regions are on, so a stale key would reach the next region");
        region->fid.key = region->key;
    }
    region->enabled = true;
    return 0;
}

/* What pinning the pages would say. */
static int check_host_memory(const struct domain *domain, struct iovec range, uint64_t access) {
    if (!(domain->mr_mode & FI_MR_ALLOCATED) && !profile.device_memory) return 0;
    enum protection protection = least_protection(range.iov_base, range.iov_len);
    REQUIRE(protection != UNMAPPED, "FI_MR_ALLOCATED: a region is not all mapped");
    REQUIRE(protection != NO_ACCESS, "FI_MR_HMEM: memory that the processor cannot read was registered as host memory");
    bool written = access & (FI_RECV | FI_READ | FI_REMOTE_WRITE);
    return profile.family == EFA && written && protection == READ_ONLY ? -FI_EFAULT : 0;
}

static int register_memory(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    static struct fi_ops generic_calls = FID_OPS(close_region, bind_region, control_region);
    struct domain *domain = (struct domain *)fid;
    REQUIRE(attr->iov_count == 1 && !attr->offset, "a region must be one range, with no offset");
    REQUIRE(!(flags & ~profile.registration_flags), "registration flags %#lx are not supported", flags);
    struct iovec range = *attr->mr_iov;
    if (profile.family == EFA && !range.iov_len) return -FI_EINVAL;
    if (attr->iface == FI_HMEM_SYSTEM) {
        int status = check_host_memory(domain, range, attr->access);
        if (status) return status;
        if (profile.map_cache) cache_mapping(range.iov_base, range.iov_len);
    } else {
        if (!profile.device_memory || profile.cuda_failed || attr->iface != FI_HMEM_CUDA) return -FI_ENOSYS;
        REQUIRE(domain->caps & FI_HMEM, "FI_MR_HMEM: device memory was registered without the capability FI_HMEM");
        size_t reach = rest_of_chunk(range.iov_base);
        if (!reach) return -FI_EIO;
        REQUIRE(profile.family != CXI || range.iov_len <= reach, "cxi would map only the first chunk of a GPU's range");
        if (range.iov_len > reach) return -FI_EINVAL;
    }
    bool has_cache = profile.family == VERBS && strcmp(getenv("FI_MR_CACHE_MAX_COUNT") ?: "", "0");
    REQUIRE(!has_cache || flags & UNCACHED_REGISTRATION, "verbs would cache a region, and leave it open after its close");

    LOCK(domain);
    uint64_t serial = ++domain->registrations, key = attr->requested_key;
    if (domain->mr_mode & FI_MR_PROV_KEY) {
        key = (profile.family == CXI ? 1ULL << 63 : 1ULL << 31) | serial;
    } else {
        REQUIRE(profile.key_size == 8 || !(key >> 8 * profile.key_size), "key %#lx is longer than mr_key_size", key);
        if (region_with_key(domain, key)) return -FI_ENOKEY;
    }
    struct region *region = zeroed(sizeof *region);
    int gpu = attr->iface == FI_HMEM_CUDA ? attr->device.cuda : HOST_MEMORY;
    region->domain = domain;
    region->span = (struct span){range.iov_base, range.iov_len, gpu, (void *)(0xde5c00000000 + serial)};
    region->access = attr->access;
    region->key = key;
    region->taken_for_host = has_cache;
    region->requested_key = attr->requested_key;
    region->enabled = !(domain->mr_mode & FI_MR_ENDPOINT);
    region->fid = (struct fid_mr){
        {FI_CLASS_MR, attr->context, &generic_calls},
        region->span.descriptor,
        region->enabled ? key : FI_KEY_NOTAVAIL,
    };
    LIST_INSERT_HEAD(&domain->regions, region, in_domain);
    domain->children++;
    *out = &region->fid;
    return 0;
}

static int register_host_memory(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t offset,
                                uint64_t key, uint64_t flags, struct fid_mr **out, void *context) {
    struct fi_mr_attr attr = {
        .mr_iov = &(struct iovec){(void *)start, len},
        .iov_count = 1,
        .access = access,
        .offset = offset,
        .requested_key = key,
        .context = context,
    };
    return register_memory(fid, &attr, flags, out);
}

struct fi_ops_mr registration_calls = {sizeof registration_calls, register_host_memory, UNSUPPORTED, register_memory};
