/* What the cases share: a way to open endpoints and wait for them, and the table that names them. */
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../strict/profiles.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define OK(call) CHECK((call) == 0)

#define MIB (1 << 20)
#define ALL_RIGHTS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

struct test_case {
    const char *name;
    void (*run)(void);
    const char *profiles; /* separated by spaces; each must be among those that self-test runs */
    const char *breach;   /* part of the message that it must abort with, or null if it must succeed */
    uint32_t min_library;
};
#define CASE(function, profiles, breach) {#function, function, profiles, breach, 0}
extern const struct test_case breaches[], behaviours[]; /* each ends with an empty one */

struct side {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *queue;
    struct fid_av *peers;
    struct fid_ep *endpoint;
    fi_addr_t peer;
    char *memory; /* MIB bytes */
    struct fid_mr *region;
    void *descriptor;
    struct fi_context2 context;
};

/* These begin as a correct program would have them. A case changes them before it opens anything. */
extern struct fi_info *hints;
extern uint32_t api_version;
extern struct fi_cq_attr queue_attr;
extern bool binds_event_queue, key_cache, optimized_keys;
extern struct side a, b;

void reset_hints(void);
bool poses_as(const char *provider);
struct fi_info *find(void);
/* Opens a and b, each with a region that has every right, and with the other as its peer. */
void open_pair(void);
char *map(size_t len, int protection);
/* Registers, binds and enables. */
struct fid_mr *add_region(struct side *side, void *start, size_t len, uint64_t access, enum fi_hmem_iface iface);
/* The next completion, successful or not. */
struct fi_cq_err_entry next_completion(struct side *side);
void send_one(size_t len);
/* Posts a read or write between a's memory and b's. */
ssize_t post_rma(uint64_t kind, size_t len, uint64_t address, uint64_t key, uint64_t flags);
uint64_t base_of(const struct side *side);
