/* An endpoint's life, name and options. */
#include "strict.h"

#define SMALL_QUEUE 8

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags) {
    struct endpoint *endpoint = (struct endpoint *)fid;
    LOCK(endpoint->domain);
    REQUIRE(!endpoint->enabled, "an endpoint was bound after it was enabled");
    if (other->fclass == FI_CLASS_EQ) {
        endpoint->has_event_queue = true;
    } else if (other->fclass == FI_CLASS_AV) {
        endpoint->peers = (struct address_vector *)other;
        endpoint->peers->endpoints++;
    } else if (other->fclass == FI_CLASS_CQ && !(flags & ~(FI_TRANSMIT | FI_RECV))) {
        struct completion_queue *queue = (struct completion_queue *)other;
        if (flags & FI_TRANSMIT) endpoint->tx_queue = queue, queue->endpoints++;
        if (flags & FI_RECV) endpoint->rx_queue = queue, queue->endpoints++;
    } else {
        unsupported();
    }
    return 0;
}

static int control_endpoint(struct fid *fid, int command, void *argument) {
    struct endpoint *endpoint = (struct endpoint *)fid;
    if (command != FI_ENABLE) return -FI_ENOSYS;
    LOCK(endpoint->domain);
    REQUIRE(endpoint->peers && endpoint->tx_queue && endpoint->rx_queue && !endpoint->enabled,
            "an endpoint is enabled once, with an address vector and completion queues");
    REQUIRE(profile.family != EFA || endpoint->has_event_queue,
            "an endpoint was enabled with no event queue, so efa would abort on its first internal error");
    int status = start_adapter(endpoint);
    endpoint->enabled = !status;
    return status;
}

#define FREE_ALL(list) \
    for (typeof(TAILQ_FIRST(list)) item; (item = TAILQ_FIRST(list)); free(item)) TAILQ_REMOVE(list, item, in_endpoint)

static int close_endpoint(struct fid *fid) {
    struct endpoint *endpoint = (struct endpoint *)fid;
    if (endpoint->enabled) stop_adapter(endpoint);
    LOCK(endpoint->domain);
    REQUIRE(!endpoint->regions, "FI_MR_ENDPOINT: an endpoint was closed before %zu of its regions", endpoint->regions);
    FREE_ALL(&endpoint->transmits);
    FREE_ALL(&endpoint->receives);
    FREE_ALL(&endpoint->messages);
    FREE_ALL(&endpoint->late_writes);
    if (endpoint->peers) endpoint->peers->endpoints--;
    if (endpoint->tx_queue) endpoint->tx_queue->endpoints--;
    if (endpoint->rx_queue) endpoint->rx_queue->endpoints--;
    LIST_REMOVE(endpoint, in_domain);
    endpoint->domain->children--;
    free(endpoint);
    return 0;
}

static int get_name(struct fid *fid, void *address, size_t *len) {
    struct endpoint *endpoint = (struct endpoint *)fid;
    REQUIRE(endpoint->enabled, "an endpoint has no name until it is enabled");
    size_t room = *len;
    *len = profile.address_size;
    if (room < *len) return -FI_ETOOSMALL;
    write_address(wire_name(endpoint->wire), address);
    return 0;
}

static int get_option(struct fid *fid, int level, int option, void *value, size_t *len) {
    if (level != FI_OPT_ENDPOINT || !profile.has_rma_options) return -FI_ENOPROTOOPT;
    if (option != EFA_EMULATED_READ && option != EFA_EMULATED_WRITE) return -FI_ENOPROTOOPT;
    if (*len < sizeof(bool)) return -FI_ETOOSMALL;
    *(bool *)value = !(profile.device_rma & (option == EFA_EMULATED_READ ? FI_READ : FI_WRITE));
    *len = sizeof(bool);
    return 0;
}

static int set_option(struct fid *fid, int level, int option, const void *value, size_t len) {
    if (level == FI_OPT_ENDPOINT && option == CUDA_API_PERMITTED && profile.has_rma_options) {
        struct endpoint *endpoint = (struct endpoint *)fid;
        REQUIRE(!endpoint->enabled, "FI_OPT_CUDA_API_PERMITTED was set after the endpoint was enabled");
        if (len != sizeof(bool) || !profile.device_memory || profile.cuda_failed) return -FI_EINVAL;
        endpoint->may_call_cuda = *(const bool *)value;
        return 0;
    }
    if (level != FI_OPT_ENDPOINT || option != FI_OPT_FI_HMEM_P2P || profile.family != EFA) return -FI_ENOPROTOOPT;
    if (len != sizeof(int)) return -FI_EINVAL;
    bool possible = profile.device_memory && profile.device_rma;
    return *(const int *)value == FI_HMEM_P2P_REQUIRED && !possible ? -FI_EOPNOTSUPP : 0;
}

int open_endpoint(struct fid_domain *fid, struct fi_info *info, struct fid_ep **out, void *context) {
    static struct fi_ops generic_calls = FID_OPS(close_endpoint, bind_endpoint, control_endpoint);
    static struct fi_ops_ep calls = {
        sizeof calls, UNSUPPORTED, get_option, set_option, UNSUPPORTED, UNSUPPORTED, UNSUPPORTED, UNSUPPORTED,
    };
    static struct fi_ops_cm name_calls = {
        sizeof name_calls, UNSUPPORTED, get_name,    UNSUPPORTED, UNSUPPORTED,
        UNSUPPORTED,       UNSUPPORTED, UNSUPPORTED, UNSUPPORTED, UNSUPPORTED,
    };
    struct domain *domain = (struct domain *)fid;
    REQUIRE(domain->api_version >= MIN(profile.min_api_version, fi_version()),
            "efa aborts on this adapter unless fi_getinfo is asked for version 1.18 or later");
    REQUIRE(MAX(info->tx_attr->size, info->rx_attr->size) <= domain->offer->max_queue_size,
            "an endpoint's queue is larger than the provider's limit");
    struct endpoint *endpoint = zeroed(sizeof *endpoint);
    endpoint->fid = (struct fid_ep){
        .fid = {FI_CLASS_EP, context, &generic_calls},
        .ops = &calls,
        .cm = &name_calls,
        .msg = &message_calls,
        .rma = &rma_calls,
    };
    endpoint->domain = domain;
    endpoint->caps = info->caps;
    endpoint->may_call_cuda = profile.family == EFA && domain->api_version >= FI_VERSION(1, 18);
    endpoint->op_flags = info->tx_attr->op_flags;
    endpoint->order = info->tx_attr->msg_order;
    endpoint->tx_size = profile.small_queue ? SMALL_QUEUE : info->tx_attr->size;
    endpoint->rx_size = info->rx_attr->size;
    TAILQ_INIT(&endpoint->transmits);
    TAILQ_INIT(&endpoint->receives);
    TAILQ_INIT(&endpoint->messages);
    TAILQ_INIT(&endpoint->late_writes);
    LOCK(domain);
    LIST_INSERT_HEAD(&domain->endpoints, endpoint, in_domain);
    domain->children++;
    *out = &endpoint->fid;
    return 0;
}
