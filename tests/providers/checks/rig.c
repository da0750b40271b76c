/* Opens endpoints as a correct program would. */
#include "rig.h"

struct fi_info *hints;
uint32_t api_version;
struct fi_cq_attr queue_attr = {.format = FI_CQ_FORMAT_MSG};
bool binds_event_queue = true, key_cache, optimized_keys;
struct side a, b;

bool poses_as(const char *provider) { return !strncmp(getenv("STRICT_PROVIDER_PROFILE"), provider, strlen(provider)); }

void reset_hints(void) {
    api_version = fi_version() < FI_VERSION(1, 18) ? fi_version() : FI_VERSION(1, 18);
    hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_RMA | FI_REMOTE_COMM;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
    hints->fabric_attr->prov_name = strndup(getenv("STRICT_PROVIDER_PROFILE"), 3);
    if (poses_as("efa")) hints->fabric_attr->name = "efa";
}

struct fi_info *find(void) {
    struct fi_info *info = NULL;
    return fi_getinfo(api_version, NULL, NULL, 0, hints, &info) ? NULL : info;
}

char *map(size_t len, int protection) {
    char *start = mmap(NULL, len, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

struct fid_mr *add_region(struct side *side, void *start, size_t len, uint64_t access, enum fi_hmem_iface iface) {
    static uint64_t last_key = 1000;
    struct fid_mr *region;
    struct iovec range = {start, len};
    struct fi_mr_attr attr = {
        .mr_iov = &range, .iov_count = 1, .access = access, .requested_key = ++last_key, .iface = iface};
    OK(fi_mr_regattr(side->domain, &attr, 0, &region));
    if (side->info->domain_attr->mr_mode & FI_MR_ENDPOINT) {
        OK(fi_mr_bind(region, &side->endpoint->fid, 0));
        OK(fi_mr_enable(region));
    }
    return region;
}

static void open_side(struct side *side) {
    struct fid_eq *events;
    CHECK(side->info = find());
    OK(fi_fabric(side->info->fabric_attr, &side->fabric, NULL));
    OK(fi_domain(side->fabric, side->info, &side->domain, NULL));
    if (poses_as("cxi") && side->info->domain_attr->mr_mode & FI_MR_PROV_KEY) {
        OK(fi_control(&side->domain->fid, CXI_SET_PROV_KEY_CACHE, &key_cache));
        OK(fi_control(&side->domain->fid, CXI_SET_OPTIMIZED_MRS, &optimized_keys));
    }
    OK(fi_cq_open(side->domain, &queue_attr, &side->queue, NULL));
    OK(fi_av_open(side->domain, &(struct fi_av_attr){0}, &side->peers, NULL));
    OK(fi_endpoint(side->domain, side->info, &side->endpoint, NULL));
    OK(fi_ep_bind(side->endpoint, &side->queue->fid, FI_SEND | FI_RECV));
    OK(fi_ep_bind(side->endpoint, &side->peers->fid, 0));
    if (binds_event_queue && !fi_eq_open(side->fabric, &(struct fi_eq_attr){0}, &events, NULL))
        OK(fi_ep_bind(side->endpoint, &events->fid, 0));
    OK(fi_enable(side->endpoint));
    side->memory = map(MIB, PROT_READ | PROT_WRITE);
    side->region = add_region(side, side->memory, MIB, ALL_RIGHTS, FI_HMEM_SYSTEM);
    side->descriptor = fi_mr_desc(side->region);
}

static void introduce(struct side *side, struct side *peer) {
    char name[64];
    size_t len = sizeof name;
    OK(fi_getname(&peer->endpoint->fid, name, &len));
    CHECK(len == side->info->src_addrlen);
    CHECK(fi_av_insert(side->peers, name, 1, &side->peer, 0, NULL) == 1);
}

void open_pair(void) {
    open_side(&a);
    open_side(&b);
    introduce(&a, &b);
    introduce(&b, &a);
}

struct fi_cq_err_entry next_completion(struct side *side) {
    struct fi_cq_err_entry entry = {0};
    ssize_t status;
    while ((status = fi_cq_read(side->queue, &entry, 1)) == -FI_EAGAIN) usleep(50);
    CHECK(status == 1 || (status == -FI_EAVAIL && fi_cq_readerr(side->queue, &entry, 0) == 1));
    return entry;
}

void send_one(size_t len) { OK(fi_send(a.endpoint, a.memory, len, a.descriptor, a.peer, &a.context)); }

ssize_t post_rma(uint64_t kind, size_t len, uint64_t address, uint64_t key, uint64_t flags) {
    struct fi_rma_iov remote = {address, len, key};
    struct fi_msg_rma call = {&(struct iovec){a.memory, len}, &a.descriptor, 1, a.peer, &remote, 1, &a.context, 0};
    return kind == FI_READ ? fi_readmsg(a.endpoint, &call, flags) : fi_writemsg(a.endpoint, &call, flags);
}

uint64_t base_of(const struct side *side) {
    return side->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)side->memory : 0;
}
