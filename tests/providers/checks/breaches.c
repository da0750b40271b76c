/* Each case breaks one rule, and the provider must abort and name it. */
#include "rig.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static struct fid_mr *unbound_region(struct side *side) {
    struct fid_mr *region;
    OK(fi_mr_reg(side->domain, side->memory, MIB, ALL_RIGHTS, 0, 7, 0, &region, NULL));
    return region;
}

static void write_and_wait(uint64_t address, uint64_t key) {
    OK(post_rma(FI_WRITE, 8, address, key, FI_DELIVERY_COMPLETE));
    next_completion(&a);
}

static void receive_one(void) { OK(fi_recv(b.endpoint, b.memory, 8, b.descriptor, FI_ADDR_UNSPEC, &b.context)); }

/* Leaves a's next send unanswered, since b has more messages waiting than it will answer for. */
static void fill_backlog(void) {
    for (int i = 0; i < 1024; i++) send_one(0);
    for (int i = 0; i < 1024; i++) next_completion(&a);
}

static void no_context(void) {
    open_pair();
    fi_send(a.endpoint, a.memory, 8, a.descriptor, a.peer, NULL);
}

static void context_used_twice(void) {
    hints->fabric_attr->name = NULL;
    open_pair();
    receive_one();
    receive_one();
}

static void context_changed(void) {
    open_pair();
    receive_one();
    b.context.internal[7] = NULL;
    send_one(8);
    next_completion(&b);
}

static void no_descriptor(void) {
    open_pair();
    a.descriptor = NULL;
    send_one(8);
}

static void descriptor_too_short(void) {
    open_pair();
    send_one(MIB + 1);
}

static void descriptor_without_the_right(void) {
    open_pair();
    a.descriptor = fi_mr_desc(add_region(&a, a.memory, MIB, FI_RECV, FI_HMEM_SYSTEM));
    send_one(8);
}

static void descriptor_closed(void) {
    open_pair();
    fi_close(&a.region->fid);
    send_one(8);
}

static void region_closed_under_a_receive(void) {
    open_pair();
    receive_one();
    fi_close(&b.region->fid);
    send_one(8);
    next_completion(&b);
}

static void region_closed_before_the_handshake(void) {
    /* A child's endpoint is stopped, so it cannot answer. */
    int ends[2];
    char name[32];
    OK(pipe(ends));
    pid_t child = fork();
    open_pair();
    if (!child) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        OK(fi_getname(&b.endpoint->fid, name, &(size_t){sizeof name}));
        CHECK(write(ends[1], name, sizeof name) == sizeof name);
        raise(SIGSTOP);
    }
    CHECK(waitpid(child, NULL, WUNTRACED) == child && read(ends[0], name, sizeof name) == sizeof name);
    CHECK(fi_av_insert(a.peers, name, 1, &a.peer, 0, NULL) == 1);
    OK(post_rma(FI_WRITE, 8, 0, 0, 0));
    fi_close(&a.region->fid);
}

static void offset_for_a_virtual_address(void) {
    open_pair();
    write_and_wait(0, fi_mr_key(b.region));
}

static void virtual_address_for_an_offset(void) {
    open_pair();
    write_and_wait((uintptr_t)b.memory, fi_mr_key(b.region));
}

static void requested_key(void) {
    open_pair();
    unbound_region(&b);
    write_and_wait(base_of(&b), 7);
}

static void key_too_long(void) {
    hints->domain_attr->mr_mode &= ~FI_MR_PROV_KEY;
    open_pair();
    fi_mr_reg(a.domain, a.memory, 8, FI_REMOTE_READ, 0, 1ULL << 32, 0, &a.region, NULL);
}

static void unmapped_memory(void) {
    open_pair();
    munmap(a.memory + MIB / 2, MIB / 4);
    unbound_region(&a);
}

static void unmapped_while_registered(void) {
    open_pair();
    munmap(a.memory, MIB);
    fi_close(&a.region->fid);
}

static void uncached_flag(void) {
    open_pair();
    fi_mr_reg(a.domain, a.memory, 8, FI_SEND, 0, 0, UNCACHED_REGISTRATION, &a.region, NULL);
}

static void enabled_before_bound(void) {
    open_pair();
    fi_mr_enable(unbound_region(&a));
}

static void bound_to_a_disabled_endpoint(void) {
    open_pair();
    OK(fi_endpoint(a.domain, a.info, &a.endpoint, NULL));
    fi_mr_bind(unbound_region(&a), &a.endpoint->fid, 0);
}

static void bound_needlessly(void) {
    open_pair();
    fi_mr_bind(a.region, &a.endpoint->fid, 0);
}

static void descriptor_before_enabled(void) {
    open_pair();
    a.descriptor = fi_mr_desc(unbound_region(&a));
    send_one(8);
}

static void key_before_enabled(void) {
    open_pair();
    write_and_wait(0, fi_mr_key(unbound_region(&b)));
}

static void endpoint_closed_before_its_region(void) {
    open_pair();
    fi_close(&a.endpoint->fid);
}

static void queue_closed_before_its_endpoint(void) {
    open_pair();
    fi_close(&a.queue->fid);
}

static void peers_closed_before_their_endpoint(void) {
    open_pair();
    fi_close(&a.peers->fid);
}

static void domain_closed_first(void) {
    open_pair();
    fi_close(&a.domain->fid);
}

static void key_cache_left_on(void) {
    key_cache = true;
    open_pair();
}

static void optimized_keys_left_on(void) {
    optimized_keys = true;
    open_pair();
}

static void setting_changed_late(void) {
    open_pair();
    fi_control(&a.domain->fid, CXI_SET_PROV_KEY_CACHE, &(bool){false});
}

static void device_memory_as_host_memory(void) {
    open_pair();
    add_region(&a, map(MIB, PROT_NONE), MIB, FI_SEND, FI_HMEM_SYSTEM);
}

static void device_memory_without_a_descriptor(void) {
    open_pair();
    fi_inject(a.endpoint, map(MIB, PROT_NONE), 8, a.peer);
}

static void device_memory_without_the_capability(void) {
    open_pair();
    add_region(&a, map(MIB, PROT_NONE), MIB, FI_SEND, FI_HMEM_CUDA);
}

static void inject_too_long(void) {
    open_pair();
    fi_inject(a.endpoint, a.memory, a.info->tx_attr->inject_size + 1, a.peer);
}

static void message_too_long(void) {
    hints->fabric_attr->name = NULL;
    open_pair();
    send_one(9000);
}

static void too_many_buffers(void) {
    open_pair();
    fi_sendv(a.endpoint, (struct iovec[]){{a.memory, 1}, {a.memory, 1}}, NULL, 2, a.peer, &a.context);
}

static void too_many_ranges(void) {
    open_pair();
    fi_writemsg(a.endpoint, &(struct fi_msg_rma){.rma_iov = (struct fi_rma_iov[2]){{0}}, .rma_iov_count = 2}, 0);
}

static void too_many_receives(void) {
    open_pair();
    for (size_t i = 0; i <= b.info->rx_attr->size; i++) receive_one();
}

static void unsupported_flag(void) {
    open_pair();
    post_rma(FI_WRITE, 8, base_of(&b), fi_mr_key(b.region), FI_INJECT_COMPLETE);
}

static void rma_without_the_capability(void) {
    hints->caps &= ~FI_RMA;
    open_pair();
    write_and_wait(base_of(&b), fi_mr_key(b.region));
}

static void rma_by_software(void) {
    open_pair();
    write_and_wait(base_of(&b), fi_mr_key(b.region));
}

static void rma_through_shm(void) {
    hints->caps &= ~FI_REMOTE_COMM;
    rma_by_software();
}

static void no_event_queue(void) {
    binds_event_queue = false;
    open_pair();
}

static void old_api_version(void) {
    api_version = FI_VERSION(1, 17);
    open_pair();
}

static void posted_before_enabled(void) {
    open_pair();
    OK(fi_endpoint(a.domain, a.info, &a.endpoint, NULL));
    send_one(8);
}

static void missing_call(void) {
    open_pair();
    fi_cq_sread(a.queue, NULL, 1, NULL, 0);
}

static void waiting_on_opx(void) {
    open_pair();
    fi_trywait(a.fabric, &(struct fid *){&a.queue->fid}, 1);
}

static void queue_overrun(void) {
    queue_attr.size = 4;
    open_pair();
    for (int i = 0; i < 5; i++) send_one(8);
    pause();
}

static void removed_peer(void) {
    open_pair();
    OK(fi_av_remove(a.peers, &a.peer, 1, 0));
    send_one(8);
}

static void peer_removed_under_a_send(void) {
    open_pair();
    fill_backlog();
    send_one(8);
    fi_av_remove(a.peers, &a.peer, 1, 0);
}

const struct test_case breaches[] = {
    CASE(no_context, "opx-1.17", "has no context"),
    CASE(context_used_twice, "opx-1.17 efa-2", "already in use"),
    CASE(context_changed, "opx-1.17", "context was changed"),
    CASE(no_descriptor, "efa-2", "has no descriptor"),
    CASE(descriptor_too_short, "efa-2", "does not cover"),
    CASE(descriptor_without_the_right, "efa-2", "lacks the right to FI_SEND"),
    CASE(descriptor_closed, "efa-2", "not that of an open region"),
    CASE(region_closed_under_a_receive, "efa-2", "while a receive used it"),
    CASE(region_closed_before_the_handshake, "efa-2", "use after free"),
    CASE(offset_for_a_virtual_address, "efa-2", "FI_MR_VIRT_ADDR is set"),
    CASE(virtual_address_for_an_offset, "cxi-2", "FI_MR_VIRT_ADDR is clear"),
    CASE(requested_key, "efa-2", "FI_MR_PROV_KEY"),
    CASE(key_too_long, "cxi-2", "mr_key_size"),
    CASE(unmapped_memory, "efa-2", "not all mapped"),
    CASE(unmapped_while_registered, "cxi-2", "unmapped before"),
    CASE(uncached_flag, "efa-2", "registration flags"),
    CASE(enabled_before_bound, "cxi-2", "enabled before it was bound"),
    CASE(bound_to_a_disabled_endpoint, "cxi-2", "to an enabled endpoint"),
    CASE(bound_needlessly, "efa-2", "FI_MR_ENDPOINT is clear"),
    CASE(descriptor_before_enabled, "cxi-2", "used before it was enabled"),
    CASE(key_before_enabled, "cxi-2", "key was read before"),
    CASE(endpoint_closed_before_its_region, "cxi-2", "closed before 1 of its regions"),
    CASE(queue_closed_before_its_endpoint, "opx-2", "completion queue was closed"),
    CASE(peers_closed_before_their_endpoint, "opx-2", "address vector was closed"),
    CASE(domain_closed_first, "opx-2", "domain was closed"),
    CASE(key_cache_left_on, "cxi-2", "key cache is on"),
    CASE(optimized_keys_left_on, "cxi-2", "optimized regions are on"),
    CASE(setting_changed_late, "cxi-2", "setting was changed after"),
    CASE(device_memory_as_host_memory, "efa-2+hmem", "registered as host memory"),
    CASE(device_memory_without_a_descriptor, "efa-2+hmem", "device memory has no descriptor"),
    CASE(device_memory_without_the_capability, "efa-2+hmem", "without the capability"),
    CASE(inject_too_long, "opx-2", "inject_size"),
    CASE(message_too_long, "efa-2", "largest message"),
    CASE(too_many_buffers, "cxi-2", "iov_limit"),
    CASE(too_many_ranges, "cxi-2", "rma_iov_limit"),
    CASE(too_many_receives, "cxi-2", "more receives"),
    CASE(unsupported_flag, "efa-2", "operation flags"),
    CASE(rma_without_the_capability, "cxi-2", "lacks the capability FI_WRITE"),
    CASE(rma_by_software, "efa-1.17 efa-2-read-only opx-2", "by software"),
    CASE(rma_through_shm, "efa-2", "through shm"),
    CASE(no_event_queue, "efa-1.17", "no event queue"),
    {"old_api_version", old_api_version, "efa-2-no-rdma", "version 1.18", FI_VERSION(1, 18)},
    CASE(posted_before_enabled, "cxi-2", "before its endpoint was enabled"),
    CASE(missing_call, "cxi-2", "provider lacks"),
    CASE(waiting_on_opx, "opx-2", "null pointer"),
    CASE(queue_overrun, "cxi-2", "overrun"),
    CASE(removed_peer, "cxi-2", "not in the address vector"),
    CASE(peer_removed_under_a_send, "efa-2", "never complete"),
    {0},
};
