/* The entry point, the fabric and its domains, and how a breach is reported. */
#include "strict.h"

#include <rdma/providers/fi_prov.h>
#include <stdarg.h>
#include <stdio.h>

void breach(const char *format, ...) {
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "strict provider (%s): BREACH: %s\n", profile.name ?: "no profile", text);
    abort();
}

void unsupported(void) { breach("a call that this provider lacks; a debugger's backtrace names it"); }

void *zeroed(size_t size) {
    void *memory = calloc(1, size);
    REQUIRE(memory, "no memory for %zu bytes", size);
    return memory;
}

static int close_domain(struct fid *fid) {
    struct domain *domain = (struct domain *)fid;
    REQUIRE(!domain->children, "a domain was closed before %zu of its objects", domain->children);
    check_cached_mappings();
    pthread_mutex_destroy(&domain->lock);
    free(domain);
    return 0;
}

static int control_domain(struct fid *fid, int command, void *argument) {
    struct domain *domain = (struct domain *)fid;
    if (profile.family != CXI) return -FI_ENOSYS;
    if (!argument || command < CXI_SET_MR_MATCH_EVENTS || command > CXI_GET_PROV_KEY_CACHE) return -FI_EINVAL;
    LOCK(domain);
    /* The commands come in pairs, a SET and then its GET. */
    bool *settings[] = {&domain->match_events, &domain->optimized_keys, &domain->key_cache};
    bool *setting = settings[(command - CXI_SET_MR_MATCH_EVENTS) / 2], *value = argument;
    if ((command - CXI_SET_MR_MATCH_EVENTS) % 2) {
        *value = *setting;
        return 0;
    }
    if (command != CXI_SET_MR_MATCH_EVENTS && !(domain->mr_mode & FI_MR_PROV_KEY)) return -FI_EINVAL;
    REQUIRE(LIST_EMPTY(&domain->regions) && LIST_EMPTY(&domain->endpoints),
            "a domain's setting was changed after an endpoint or region was made");
    *setting = *value;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
    static struct fi_ops generic_calls = FID_OPS(close_domain, UNSUPPORTED, control_domain);
    static struct fi_ops_domain calls = {
        sizeof calls, open_address_vector, open_completion_queue, open_endpoint, UNSUPPORTED, UNSUPPORTED,
        UNSUPPORTED,  UNSUPPORTED,         UNSUPPORTED,           UNSUPPORTED,   UNSUPPORTED, UNSUPPORTED,
    };
    const struct offer *offer = &profile.offers[strcmp(info->fabric_attr->name, profile.offers[0].fabric) != 0];
    if (!offer->fabric) return -FI_EINVAL;
    struct domain *domain = zeroed(sizeof *domain);
    domain->fid = (struct fid_domain){{FI_CLASS_DOMAIN, context, &generic_calls}, &calls, &registration_calls};
    pthread_mutex_init(&domain->lock, NULL);
    domain->offer = offer;
    domain->api_version = fabric->api_version;
    domain->caps = info->caps;
    domain->mr_mode = offer->mr_mode | (info->domain_attr->mr_mode & offer->optional_mr_mode);
    domain->uses_shm = !strcmp(offer->fabric, "efa") && (info->caps & FI_LOCAL_COMM || !(info->caps & FI_REMOTE_COMM));
    domain->key_cache = domain->optimized_keys = profile.family == CXI && domain->mr_mode & FI_MR_PROV_KEY;
    *out = &domain->fid;
    return 0;
}

static int close_fabric(struct fid *fid) {
    free(fid);
    return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops generic_calls = FID_OPS(close_fabric, UNSUPPORTED, UNSUPPORTED);
    static struct fi_ops_fabric calls = {
        sizeof calls, open_domain, UNSUPPORTED, open_event_queue, UNSUPPORTED, try_wait, UNSUPPORTED,
    };
    *out = zeroed(sizeof **out);
    **out = (struct fid_fabric){{FI_CLASS_FABRIC, context, &generic_calls}, &calls, attr->api_version};
    return 0;
}

__attribute__((visibility("default"))) struct fi_provider *fi_prov_ini(void) {
    /* Of two providers with one name, libfabric uses that with the higher version. */
    static struct fi_provider provider = {
        .version = FI_VERSION(9999, 0),
        .fi_version = FI_VERSION(9999, 0),
        .getinfo = get_info,
        .fabric = open_fabric,
    };
    const char *name = getenv("STRICT_PROVIDER_PROFILE") ?: "";
    REQUIRE(choose_profile(name), "unknown profile or switch in '%s': see scripts/with-strict-provider", name);
    provider.name = profile.provider;
    /* This setting is the only sign of a libfabric that was built with CUDA. */
    if (profile.device_memory) fi_param_define(NULL, "hmem_cuda_use_gdrcopy", FI_PARAM_BOOL, "Unused.");
    return &provider;
}
