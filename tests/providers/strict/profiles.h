/* What the providers that we pose as publish, and how they behave where a program could tell. */
#pragma once

#include <rdma/fabric.h>
#include <stdbool.h>

/* One answer of fi_getinfo. */
struct offer {
    const char *fabric;
    uint64_t caps;
    uint64_t mode;         /* the hints must have these */
    uint64_t unasked_mode; /* returned whatever the hints say */
    int mr_mode;
    int optional_mr_mode; /* demanded once the hints offer it */
    uint64_t op_flags;
    uint64_t order;         /* what may be asked for */
    uint64_t unasked_order; /* what is kept regardless */
    enum fi_progress progress;
    enum fi_av_type av_type;
    size_t inject_size, max_message, max_rma, iov_limit;
    size_t tx_size, rx_size; /* by default */
    size_t max_queue_size;
};

enum family { EFA, CXI, OPX, VERBS };

enum waiting {
    NO_DESCRIPTOR,  /* fi_cq_open refuses FI_WAIT_FD */
    HIDDEN_REFUSAL, /* it accepts, but there is no descriptor to get, and no fi_trywait */
    STAYS_READABLE, /* fi_trywait never lowers the descriptor */
    SOUND_DESCRIPTOR,
};

struct profile {
    const char *name, *provider, *domain;
    enum family family;
    struct offer offers[2]; /* the best first; an unused one has no fabric */
    uint32_t address_format;
    size_t address_size, key_size, min_cq_size;
    enum waiting waiting;
    int dead_peer_error; /* 0 if operations just never finish */
    int bad_key_error;
    uint64_t device_rma; /* which of FI_READ and FI_WRITE the adapter does */
    uint64_t registration_flags;
    bool has_rma_options;     /* efa's FI_OPT_EFA_EMULATED_READ and the like */
    uint32_t min_api_version; /* opening an endpoint under an earlier one aborts */

    /* The switches. */
    bool device_memory, small_queue, raw_keys, map_cache, cuda_failed;
};

extern struct profile profile;

/* Sets `profile` from "NAME" or "NAME+SWITCH...". False if a word is unknown. */
bool choose_profile(const char *text);

/* These are newer than the headers that we build with. */
enum {
    CUDA_API_PERMITTED = 10,
    EFA_EMULATED_READ = -0xefa0000 + 1,
    EFA_EMULATED_WRITE = -0xefa0000 + 2,
    CXI_SET_MR_MATCH_EVENTS = -0xccc0000 + 3,
    CXI_GET_MR_MATCH_EVENTS,
    CXI_SET_OPTIMIZED_MRS,
    CXI_GET_OPTIMIZED_MRS,
    CXI_SET_PROV_KEY_CACHE,
    CXI_GET_PROV_KEY_CACHE,
};
/* The adapter's own reasons for a failure. Both adapters happen to give a stale key this number. */
enum { REASON_STALE_KEY = 7, REASON_OTHER = 13 };
#define UNCACHED_REGISTRATION (1ULL << 60)
