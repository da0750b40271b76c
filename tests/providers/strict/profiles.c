/* The table of profiles, from the providers' source at libfabric 1.17 and 2.6. Sizes that come from the adapter
 * are typical ones. Tagged messages and atomics are left out, as fabricci uses neither. */
#include "profiles.h"

#include <rdma/fi_errno.h>
#include <stdlib.h>
#include <string.h>

#define MESSAGES (FI_MSG | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM)
#define RMA (FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define COMMON_FLAGS (FI_INJECT | FI_COMPLETION | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define EFA_MR_MODE (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

#define EFA_OFFER(inject, always_ordered, progress_model)                                                    \
    {                                                                                                        \
        .fabric = "efa", .caps = MESSAGES | RMA, .mr_mode = EFA_MR_MODE, .optional_mr_mode = FI_MR_LOCAL,    \
        .op_flags = COMMON_FLAGS, .order = FI_ORDER_SAS, .unasked_order = always_ordered,                    \
        .progress = progress_model, .av_type = FI_AV_TABLE, .inject_size = inject, .max_message = SIZE_MAX,  \
        .max_rma = SIZE_MAX, .iov_limit = 4, .tx_size = 4096, .rx_size = 8192, .max_queue_size = 8192,       \
    }

#define EFA_DIRECT_OFFER(rma)                                                                                \
    {                                                                                                        \
        .fabric = "efa-direct", .caps = MESSAGES | rma, .mode = FI_CONTEXT2,                                 \
        .mr_mode = EFA_MR_MODE | FI_MR_LOCAL, .op_flags = COMMON_FLAGS, .progress = FI_PROGRESS_AUTO,        \
        .av_type = FI_AV_TABLE, .inject_size = 32, .max_message = 8928, .max_rma = 1 << 30, .iov_limit = 2,  \
        .tx_size = 4096, .rx_size = 8192, .max_queue_size = 8192,                                            \
    }

#define EFA_DEVICE                                                                                           \
    .provider = "efa", .domain = "efa_0-rdm", .family = EFA, .address_format = FI_ADDR_EFA,                  \
    .address_size = 32, .key_size = 4, .min_cq_size = 8192

#define EFA_2(direct_rma)                                                                                    \
    EFA_DEVICE, .offers = {EFA_DIRECT_OFFER(direct_rma), EFA_OFFER(4096, 0, FI_PROGRESS_MANUAL)},            \
    .waiting = STAYS_READABLE, .dead_peer_error = FI_ENOTCONN, .bad_key_error = FI_EINVAL,                   \
    .registration_flags = FI_HMEM_DEVICE_ONLY, .has_rma_options = true

#define OPX_OFFER(context_mode, registration_mode)                                                           \
    {                                                                                                        \
        .fabric = "OPX-100", .caps = MESSAGES | RMA, .mode = context_mode, .unasked_mode = FI_ASYNC_IOV,     \
        .mr_mode = registration_mode, .op_flags = COMMON_FLAGS | FI_INJECT_COMPLETE, .order = FI_ORDER_SAS,  \
        .progress = FI_PROGRESS_AUTO, .av_type = FI_AV_MAP, .inject_size = 16, .max_message = SIZE_MAX,      \
        .max_rma = SIZE_MAX, .iov_limit = 1, .tx_size = SIZE_MAX, .rx_size = SIZE_MAX,                       \
        .max_queue_size = SIZE_MAX,                                                                          \
    }

#define OPX_DEVICE                                                                                           \
    .provider = "opx", .domain = "hfi1_0", .family = OPX, .address_format = FI_ADDR_OPX, .key_size = 8,      \
    .waiting = HIDDEN_REFUSAL, .registration_flags = UINT64_MAX

static const struct profile profiles[] = {
    {
        .name = "efa-1.17",
        EFA_DEVICE,
        .offers = {EFA_OFFER(3928, FI_ORDER_SAS, FI_PROGRESS_AUTO)},
        .waiting = NO_DESCRIPTOR,
        .dead_peer_error = FI_EIO,
        .registration_flags = FI_HMEM_DEVICE_ONLY | UNCACHED_REGISTRATION,
    },
    {.name = "efa-2", EFA_2(RMA), .device_rma = FI_READ | FI_WRITE},
    {.name = "efa-2-read-only", EFA_2(0), .device_rma = FI_READ},
    {.name = "efa-2-no-rdma", EFA_2(0), .min_api_version = FI_VERSION(1, 18)},
    {
        .name = "cxi-2",
        .provider = "cxi",
        .domain = "cxi0",
        .family = CXI,
        .offers = {{
            .fabric = "cxi",
            .caps = MESSAGES | RMA,
            .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED,
            .optional_mr_mode = FI_MR_PROV_KEY,
            .op_flags = COMMON_FLAGS | FI_INJECT_COMPLETE | FI_MORE,
            .order = FI_ORDER_SAS | FI_ORDER_WAW | FI_ORDER_RMA_WAW,
            .progress = FI_PROGRESS_MANUAL,
            .inject_size = 192,
            .max_message = UINT32_MAX,
            .max_rma = UINT32_MAX,
            .iov_limit = 1,
            .tx_size = 1024,
            .rx_size = 1024,
            .max_queue_size = 15360,
        }},
        .address_format = FI_ADDR_CXI,
        .address_size = 8,
        .key_size = 4,
        .waiting = SOUND_DESCRIPTOR,
        .dead_peer_error = FI_EHOSTUNREACH,
        .bad_key_error = FI_EIO,
        .device_rma = FI_READ | FI_WRITE,
        .registration_flags = UINT64_MAX,
    },
    {
        /* The real one has connected endpoints only. Its registrations and RMA are the same without them. */
        .name = "verbs-2",
        .provider = "verbs",
        .domain = "mlx5_0",
        .family = VERBS,
        .offers = {{
            .fabric = "IB-0xfe80000000000000",
            .caps = MESSAGES | RMA,
            .mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
            .op_flags = COMMON_FLAGS | FI_INJECT_COMPLETE,
            .order = FI_ORDER_SAS,
            .progress = FI_PROGRESS_AUTO,
            .inject_size = 256,
            .max_message = 1 << 30,
            .max_rma = 1 << 30,
            .iov_limit = 4,
            .tx_size = 384,
            .rx_size = 384,
            .max_queue_size = 8192,
        }},
        .address_format = FI_ADDR_IB_UD,
        .address_size = 32,
        .key_size = 4,
        .waiting = SOUND_DESCRIPTOR,
        .dead_peer_error = FI_ECANCELED,
        .bad_key_error = FI_EIO,
        .device_rma = FI_READ | FI_WRITE,
        .registration_flags = UNCACHED_REGISTRATION,
    },
    {.name = "opx-1.17", OPX_DEVICE, .offers = {OPX_OFFER(FI_CONTEXT2, FI_MR_SCALABLE)}, .address_size = 8},
    {.name = "opx-2", OPX_DEVICE, .offers = {OPX_OFFER(0, 0)}, .address_size = 40},
};

struct profile profile;

bool choose_profile(const char *text) {
    char *words = strdupa(text), *word = strsep(&words, "+");
    for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
        if (!strcmp(word, profiles[i].name)) profile = profiles[i];
    while ((word = strsep(&words, "+"))) {
        if (!strcmp(word, "hmem"))
            profile.device_memory = true;
        else if (!strcmp(word, "small-queue"))
            profile.small_queue = true;
        else if (!strcmp(word, "map-cache"))
            profile.map_cache = true;
        else if (!strcmp(word, "cuda-failed"))
            profile.cuda_failed = true;
        else if (!strcmp(word, "raw-keys"))
            profile.raw_keys = true;
        else
            return false;
    }
    return profile.name;
}
