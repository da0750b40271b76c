/* fi_getinfo: which hints each offer meets, and what it then says of itself. */
#include "strict.h"

#define RMA_DIRECTIONS (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define REACH (FI_LOCAL_COMM | FI_REMOTE_COMM)

static uint64_t granted_caps(const struct offer *offer, uint64_t asked) {
    /* efa claims device memory only when asked. */
    if (!asked) return offer->caps | (profile.device_memory && profile.family != EFA ? FI_HMEM : 0);
    uint64_t caps = asked;
    if (caps & FI_MSG && !(caps & (FI_SEND | FI_RECV))) caps |= FI_SEND | FI_RECV;
    if (caps & FI_RMA && !(caps & RMA_DIRECTIONS)) caps |= RMA_DIRECTIONS;
    if (profile.family != EFA || (asked & REACH) != FI_REMOTE_COMM) caps |= REACH;
    return caps;
}

/* The modes that the hints must have. Most matter only to a target of RMA. */
static int needed_mr_mode(const struct offer *offer, uint64_t asked) {
    if (profile.raw_keys) return FI_MR_RAW;
    int mode = (offer->mr_mode & ~FI_MR_SCALABLE) | (asked & FI_HMEM ? FI_MR_HMEM : 0);
    if (asked && granted_caps(offer, asked) & (FI_REMOTE_READ | FI_REMOTE_WRITE)) return mode;
    return mode & (FI_MR_LOCAL | FI_MR_HMEM) ? mode & ~(FI_MR_VIRT_ADDR | FI_MR_PROV_KEY) : 0;
}

static size_t max_size(const struct offer *offer, uint64_t caps) {
    return caps & FI_RMA ? offer->max_rma : offer->max_message;
}

static bool allows(const char *asked, const char *name) { return !asked || !strcmp(asked, name); }

static bool meets(const struct offer *offer, const struct fi_info *hints) {
    const struct fi_tx_attr *tx = hints->tx_attr;
    const struct fi_rx_attr *rx = hints->rx_attr;
    const struct fi_ep_attr *ep = hints->ep_attr;
    const struct fi_domain_attr *domain = hints->domain_attr;
    uint64_t caps = offer->caps | (profile.device_memory ? FI_HMEM : 0);
    return !((hints->caps | tx->caps | rx->caps | domain->caps) & ~caps) && !(offer->mode & ~hints->mode) &&
           (hints->addr_format == FI_FORMAT_UNSPEC || hints->addr_format == profile.address_format) &&
           (!hints->src_addr || hints->src_addrlen == profile.address_size) &&
           allows(hints->fabric_attr->name, offer->fabric) && allows(domain->name, profile.domain) &&
           (ep->type == FI_EP_UNSPEC || ep->type == FI_EP_RDM) && ep->tx_ctx_cnt <= 1 && ep->rx_ctx_cnt <= 1 &&
           ep->max_msg_size <= max_size(offer, hints->caps) &&
           (domain->data_progress != FI_PROGRESS_AUTO || offer->progress == FI_PROGRESS_AUTO) &&
           !(needed_mr_mode(offer, hints->caps) & ~domain->mr_mode) && !(tx->op_flags & ~offer->op_flags) &&
           !(rx->op_flags & ~FI_COMPLETION) && !((tx->msg_order | rx->msg_order) & ~offer->order) && !tx->comp_order &&
           !rx->comp_order && tx->inject_size <= offer->inject_size &&
           MAX(tx->size, rx->size) <= offer->max_queue_size && MAX(tx->iov_limit, rx->iov_limit) <= offer->iov_limit &&
           tx->rma_iov_limit <= 1;
}

static struct fi_info *describe(const struct offer *offer, const struct fi_info *hints) {
    struct fi_info *info = fi_allocinfo();
    struct fi_tx_attr *tx = info->tx_attr;
    struct fi_rx_attr *rx = info->rx_attr;
    struct fi_domain_attr *domain = info->domain_attr;
    info->caps = tx->caps = rx->caps = granted_caps(offer, hints->caps);
    info->mode = tx->mode = rx->mode = offer->mode | offer->unasked_mode;
    info->addr_format = profile.address_format;
    info->src_addr = zeroed(info->src_addrlen = profile.address_size);
    info->fabric_attr->name = strdup(offer->fabric);

    tx->op_flags = hints->tx_attr->op_flags;
    tx->msg_order = rx->msg_order = hints->tx_attr->msg_order | offer->unasked_order;
    tx->inject_size = offer->inject_size;
    tx->size = hints->tx_attr->size ?: offer->tx_size;
    rx->size = hints->rx_attr->size ?: offer->rx_size;
    tx->iov_limit = rx->iov_limit = offer->iov_limit;
    tx->rma_iov_limit = 1;

    info->ep_attr->type = FI_EP_RDM;
    info->ep_attr->max_msg_size = max_size(offer, info->caps);
    info->ep_attr->max_order_waw_size = offer->order & FI_ORDER_RMA_WAW ? SIZE_MAX : 0;
    info->ep_attr->tx_ctx_cnt = info->ep_attr->rx_ctx_cnt = 1;

    domain->name = strdup(profile.domain);
    domain->caps = info->caps & REACH;
    domain->threading = hints->domain_attr->threading ?: FI_THREAD_SAFE;
    domain->control_progress = domain->data_progress = hints->domain_attr->data_progress ?: FI_PROGRESS_MANUAL;
    domain->resource_mgmt = hints->domain_attr->resource_mgmt ?: FI_RM_ENABLED;
    domain->av_type = hints->domain_attr->av_type ?: offer->av_type;
    domain->mr_mode = offer->mr_mode | (hints->domain_attr->mr_mode & offer->optional_mr_mode);
    if (info->caps & FI_HMEM) domain->mr_mode |= FI_MR_HMEM;
    domain->mr_key_size = profile.family == CXI && domain->mr_mode & FI_MR_PROV_KEY ? 8 : profile.key_size;
    domain->mr_iov_limit = 1;
    return info;
}

/* A copy in which every attribute struct is present. */
static struct fi_info completed(const struct fi_info *hints, const struct fi_info *blank) {
    struct fi_info whole = hints ? *hints : *blank;
    whole.tx_attr = whole.tx_attr ?: blank->tx_attr;
    whole.rx_attr = whole.rx_attr ?: blank->rx_attr;
    whole.ep_attr = whole.ep_attr ?: blank->ep_attr;
    whole.domain_attr = whole.domain_attr ?: blank->domain_attr;
    whole.fabric_attr = whole.fabric_attr ?: blank->fabric_attr;
    return whole;
}

int get_info(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
             struct fi_info **found) {
    if (node || service) return -FI_ENODATA;
    struct fi_info *blank = fi_allocinfo(), whole = completed(hints, blank), **end = found;
    *found = NULL;
    for (const struct offer *offer = profile.offers; offer < profile.offers + 2 && offer->fabric; offer++) {
        if (hints && !meets(offer, &whole)) continue;
        *end = describe(offer, &whole);
        end = &(*end)->next;
    }
    fi_freeinfo(blank);
    return *found ? 0 : -FI_ENODATA;
}
