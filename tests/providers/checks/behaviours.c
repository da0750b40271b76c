/* Each case keeps the rules, and checks that the provider acts as the real one would. */
#include "rig.h"

#include <poll.h>

#define EVERY_PROFILE "efa-1.17 efa-2 efa-2-read-only efa-2-no-rdma cxi-2 opx-1.17 opx-2"

static void fill(char *memory) {
    for (int i = 0; i < MIB; i++) memory[i] = i % 251 + 1;
}

static bool is_filled(const char *memory) {
    for (int i = 0; i < MIB; i++)
        if (memory[i] != (char)(i % 251 + 1)) return false;
    return true;
}

static int transfer(uint64_t kind, size_t len, uint64_t address, uint64_t key) {
    OK(post_rma(kind, len, address, key, FI_DELIVERY_COMPLETE));
    struct fi_cq_err_entry entry = next_completion(&a);
    CHECK(entry.op_context == &a.context);
    return entry.err;
}

static void close_side(struct side *side) {
    struct fid *objects[] = {&side->region->fid, &side->endpoint->fid, &side->peers->fid,
                             &side->queue->fid,  &side->domain->fid,   &side->fabric->fid};
    for (size_t i = 0; i < sizeof objects / sizeof *objects; i++) OK(fi_close(objects[i]));
}

static void hints_match_or_not(void) {
    CHECK(find());
    hints->tx_attr->op_flags = FI_INJECT_COMPLETE;
    CHECK(!find() == poses_as("efa"));
    reset_hints();
    hints->mode = FI_CONTEXT;
    CHECK(!find() == poses_as("opx-1.17"));
    reset_hints();
    hints->domain_attr->mr_mode &= ~FI_MR_ENDPOINT;
    CHECK(!find() == poses_as("cxi"));
    reset_hints();
    hints->domain_attr->mr_mode &= ~FI_MR_VIRT_ADDR;
    CHECK(!find() == poses_as("efa"));
    reset_hints();
    hints->tx_attr->msg_order = FI_ORDER_RMA_WAW;
    CHECK(!find() == !poses_as("cxi"));
    reset_hints();
    hints->caps |= FI_HMEM;
    CHECK(!find());
    reset_hints();
    hints->caps = FI_MSG;
    hints->fabric_attr->name = NULL;
    CHECK(!strcmp(find()->fabric_attr->name, "efa-direct") == poses_as("efa-2"));
}

static void messages_arrive(void) {
    open_pair();
    fill(a.memory);
    OK(fi_recv(b.endpoint, b.memory, MIB, b.descriptor, FI_ADDR_UNSPEC, &b.context));
    CHECK((b.context.internal[7] != NULL) == poses_as("opx-1.17"));
    send_one(MIB);
    CHECK(!next_completion(&a).err && next_completion(&b).len == MIB && is_filled(b.memory));

    OK(fi_inject(a.endpoint, "last words", 10, a.peer));
    close_side(&a);
    OK(fi_recv(b.endpoint, b.memory, 4, b.descriptor, FI_ADDR_UNSPEC, &b.context));
    CHECK(next_completion(&b).err == FI_ETRUNC && !memcmp(b.memory, "last\5", 5));
    close_side(&b);
}

static void messages_keep_only_a_promised_order(void) {
    open_pair();
    bool in_order = true;
    for (int i = 0; i < 64; i++) {
        a.memory[i] = i;
        OK(fi_send(a.endpoint, a.memory + i, 1, a.descriptor, a.peer, NULL));
        OK(fi_recv(b.endpoint, b.memory + i, 1, b.descriptor, FI_ADDR_UNSPEC, NULL));
    }
    for (int i = 0; i < 64; i++) next_completion(&a);
    for (int i = 0; i < 64; i++) in_order &= !next_completion(&b).err && b.memory[i] == i;
    CHECK(in_order == !!(b.info->rx_attr->msg_order & FI_ORDER_SAS));
}

static void a_made_up_address_is_refused(void) {
    open_pair();
    CHECK(fi_av_insert(a.peers, (char[64]){1, 2, 3, 4, 5, 127}, 1, &a.peer, 0, NULL) == 0);
}

static void a_full_queue_says_so(void) {
    open_pair();
    close_side(&b);
    int accepted = 0;
    while (accepted < 100 && !fi_inject(a.endpoint, "", 1, a.peer)) accepted++;
    CHECK(accepted == 8 && fi_inject(a.endpoint, "", 1, a.peer) == -FI_EAGAIN);
}

static void a_dead_peer_gives_errors(void) {
    int error = poses_as("cxi") ? FI_EHOSTUNREACH : poses_as("efa-2") ? FI_ENOTCONN : FI_EIO;
    open_pair();
    send_one(8);
    OK(next_completion(&a).err);
    close_side(&b);
    send_one(8);
    struct fi_cq_err_entry entry = next_completion(&a);
    CHECK(entry.err == error && entry.op_context == &a.context);
    OK(fi_inject(a.endpoint, "", 1, a.peer));
    entry = next_completion(&a);
    CHECK(entry.err == error && !entry.op_context);
}

static void only_cxi_lowers_its_descriptor(void) {
    queue_attr.wait_obj = FI_WAIT_FD;
    open_pair();
    struct pollfd watched = {.events = POLLIN};
    struct fid *queue = &b.queue->fid;
    OK(fi_control(queue, FI_GETWAIT, &watched.fd));
    OK(fi_recv(b.endpoint, b.memory, 8, b.descriptor, FI_ADDR_UNSPEC, &b.context));
    CHECK(!fi_trywait(b.fabric, &queue, 1) && !poll(&watched, 1, 0));
    send_one(8);
    CHECK(poll(&watched, 1, -1) == 1 && fi_trywait(b.fabric, &queue, 1) == -FI_EAGAIN);
    next_completion(&b);
    CHECK(!fi_trywait(b.fabric, &queue, 1) && poll(&watched, 1, 0) == poses_as("efa"));
}

static void efa_says_who_moves_the_bytes(void) {
    open_pair();
    bool emulated = false;
    int status = fi_getopt(&a.endpoint->fid, FI_OPT_ENDPOINT, EFA_EMULATED_WRITE, &emulated, &(size_t){1});
    CHECK(status == (poses_as("efa-1.17") ? -FI_ENOPROTOOPT : 0) && emulated == poses_as("efa-2-"));
}

static void rma_is_checked(void) {
    open_pair();
    uint64_t base = base_of(&b), key = fi_mr_key(b.region);
    struct fid_mr *readable = add_region(&b, b.memory, MIB, FI_REMOTE_READ, FI_HMEM_SYSTEM);
    fill(a.memory);
    CHECK(transfer(FI_WRITE, MIB, base + 1, key) && transfer(FI_WRITE, MIB, base, fi_mr_key(readable)));
    CHECK(!b.memory[1] && !b.memory[MIB - 1]);
    CHECK(!transfer(FI_WRITE, MIB, base, key) && is_filled(b.memory));
    memset(a.memory, 0, MIB);
    OK(fi_close(&b.region->fid));
    CHECK(transfer(FI_READ, MIB, base, key) == (poses_as("efa") ? FI_EINVAL : FI_EIO) && !a.memory[0]);
    CHECK(!transfer(FI_READ, MIB, base, fi_mr_key(readable)) && is_filled(a.memory));
}

static void efa_cannot_receive_into_read_only_memory(void) {
    open_pair();
    char *memory = map(MIB, PROT_READ);
    CHECK(fi_mr_reg(a.domain, memory, MIB, FI_READ, 0, 0, 0, &a.region, NULL) == -FI_EFAULT);
    add_region(&a, memory, MIB, FI_WRITE | FI_REMOTE_READ, FI_HMEM_SYSTEM);
}

/* Whether it is late or out of turn on a given try depends on the scheduler, so these try until they have seen it. */
static void a_write_can_land_after_its_completion(void) {
    open_pair();
    volatile char *target = b.memory;
    for (bool late = false; !late;) {
        ++*a.memory;
        OK(post_rma(FI_WRITE, 1, base_of(&b), fi_mr_key(b.region), FI_TRANSMIT_COMPLETE));
        OK(next_completion(&a).err);
        for (; *target != *a.memory; usleep(100)) late = true;
    }
}

static void writes_can_swap(void) {
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    open_pair();
    a.memory[0] = 1, a.memory[1] = 2;
    while (*b.memory != 1) {
        for (int i = 0; i < 2; i++)
            OK(fi_write(a.endpoint, a.memory + i, 1, a.descriptor, a.peer, base_of(&b), fi_mr_key(b.region), NULL));
        for (int i = 0; i < 2; i++) OK(next_completion(&a).err);
    }
}

/* Closes `side`'s region once a long transfer has begun, and returns its error. Bytes go from the last to the first. */
static int close_during(uint64_t kind, struct side *side) {
    size_t len = 64 * MIB;
    for (struct side **each = (struct side *[]){&a, &b, NULL}; *each; each++) {
        (*each)->memory = map(len, PROT_READ | PROT_WRITE);
        (*each)->region = add_region(*each, (*each)->memory, len, ALL_RIGHTS, FI_HMEM_SYSTEM);
    }
    a.descriptor = fi_mr_desc(a.region);
    char *from = kind == FI_READ ? b.memory : a.memory;
    volatile char *to = kind == FI_READ ? a.memory : b.memory;
    from[0] = from[len - 1] = 1;
    OK(post_rma(kind, len, base_of(&b), fi_mr_key(b.region), FI_DELIVERY_COMPLETE));
    while (!to[len - 1]) usleep(50);
    OK(fi_close(&side->region->fid));
    bool finished_first = to[0];
    int error = next_completion(&a).err;
    CHECK(to[0] == !error);
    munmap(side->memory, len);
    return finished_first ? close_during(kind, side) : error;
}

static void closing_a_region_stops_the_bytes(void) {
    open_pair();
    CHECK(close_during(FI_WRITE, &b));
    CHECK(!close_during(FI_READ, &a) == poses_as("cxi"));
    OK(fi_send(a.endpoint, NULL, 0, NULL, a.peer, NULL));
    OK(next_completion(&a).err);
}

static void device_memory_goes_through_the_driver(void) {
    hints->caps |= FI_HMEM;
    hints->domain_attr->mr_mode &= ~FI_MR_HMEM;
    CHECK(!find());
    hints->domain_attr->mr_mode |= FI_MR_HMEM;
    open_pair();
    /* As driver.c wants it. */
    b.memory = map(2 * MIB, PROT_READ | PROT_WRITE);
    OK(mprotect(b.memory, MIB, PROT_NONE));
    uint64_t key = fi_mr_key(add_region(&b, b.memory, MIB, ALL_RIGHTS, FI_HMEM_CUDA));
    fill(a.memory);
    CHECK(!transfer(FI_WRITE, MIB, base_of(&b), key) && is_filled(b.memory + MIB));
    memset(a.memory, 0, MIB);
    CHECK(!transfer(FI_READ, MIB, base_of(&b), key) && is_filled(a.memory));
}

const struct test_case behaviours[] = {
    CASE(hints_match_or_not, EVERY_PROFILE, NULL),
    CASE(messages_arrive, EVERY_PROFILE, NULL),
    CASE(messages_keep_only_a_promised_order, "efa-1.17 efa-2", NULL),
    CASE(a_made_up_address_is_refused, "cxi-2", NULL),
    CASE(a_full_queue_says_so, "opx-2+small-queue", NULL),
    CASE(a_dead_peer_gives_errors, "efa-1.17 efa-2 cxi-2", NULL),
    CASE(only_cxi_lowers_its_descriptor, "efa-2 cxi-2", NULL),
    CASE(efa_says_who_moves_the_bytes, "efa-1.17 efa-2 efa-2-read-only", NULL),
    CASE(rma_is_checked, "efa-2 cxi-2", NULL),
    CASE(efa_cannot_receive_into_read_only_memory, "efa-2", NULL),
    CASE(a_write_can_land_after_its_completion, "cxi-2", NULL),
    CASE(writes_can_swap, "efa-2", NULL),
    CASE(closing_a_region_stops_the_bytes, "efa-2 cxi-2", NULL),
    CASE(device_memory_goes_through_the_driver, "efa-2+hmem", NULL),
    {0},
};
