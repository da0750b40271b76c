/* Looks at the program's memory, and copies to and from it. Device memory is touched only by the CUDA driver. */
#include "strict.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

enum protection least_protection(const char *start, size_t len) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return is_mapped(start, len) ? WRITABLE : UNMAPPED;
    enum protection least = WRITABLE;
    uintptr_t next = (uintptr_t)start, end = next + len, low, high;
    char rights[5];
    while (next < end && fscanf(maps, "%lx-%lx %4s%*[^\n]", &low, &high, rights) == 3) {
        if (next < low || next >= high) continue;
        least = MIN(least, rights[1] == 'w' ? WRITABLE : rights[0] == 'r' ? READ_ONLY : NO_ACCESS);
        next = high;
    }
    fclose(maps);
    /* The list can skip a line while other threads change it, so it does not decide this. */
    return is_mapped(start, len) ? least : UNMAPPED;
}

bool is_mapped(const char *start, size_t len) {
    size_t lead = (uintptr_t)start % getpagesize();
    return !len || !msync((void *)(start - lead), lead + len, MS_ASYNC) || errno != ENOMEM;
}

bool processor_can_read(const char *byte) {
    struct iovec to = {&(char){0}, 1}, from = {(void *)byte, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

static void *driver_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE), *function = driver ? dlsym(driver, name) : NULL;
    REQUIRE(function, "device memory needs %s of libcuda.so.1", name);
    dlclose(driver);
    return function;
}

/* Calls the driver's function `name`, whose parameters have the types of the arguments given. */
#define CUDA(name, types, ...)                                                 \
    do {                                                                       \
        static int(*_Atomic function) types;                                   \
        if (!function) function = driver_function(name);                       \
        int status = function(__VA_ARGS__);                                    \
        REQUIRE(!status, "FI_MR_HMEM: %s failed with error %d", name, status); \
    } while (0)

/* Returns the device, for leave_gpu. */
static int enter_gpu(int ordinal) {
    int device;
    void *context;
    CUDA("cuDeviceGet", (int *, int), &device, ordinal);
    CUDA("cuDevicePrimaryCtxRetain", (void **, int), &context, device);
    CUDA("cuCtxPushCurrent_v2", (void *), context);
    return device;
}

static void leave_gpu(int device) {
    void *context;
    CUDA("cuCtxPopCurrent_v2", (void **), &context);
    CUDA("cuDevicePrimaryCtxRelease_v2", (int), device);
}

size_t rest_of_chunk(const char *start) {
    int (*get)(uint64_t *, size_t *, uint64_t) = driver_function("cuMemGetAddressRange_v2");
    uint64_t base;
    size_t len;
    return get(&base, &len, (uintptr_t)start) ? 0 : base + len - (uintptr_t)start;
}

bool set_sync_memops(const struct span *span) {
    enum { SYNC_MEMOPS = 6 };
    int (*set)(const void *, unsigned, uint64_t) = driver_function("cuPointerSetAttribute");
    int device = enter_gpu(span->gpu), status = set(&(unsigned){1}, SYNC_MEMOPS, (uintptr_t)span->start);
    leave_gpu(device);
    return !status;
}

static void copy_on_gpu(int ordinal, uint64_t memory, char *bytes, size_t len, bool to_memory) {
    int device = enter_gpu(ordinal);
    if (to_memory)
        CUDA("cuMemcpyHtoD_v2", (uint64_t, const void *, size_t), memory, bytes, len);
    else
        CUDA("cuMemcpyDtoH_v2", (void *, uint64_t, size_t), bytes, memory, len);
    leave_gpu(device);
}

static void copy(const struct span *span, size_t offset, char *bytes, size_t len, bool to_memory) {
    for (; len; span++) {
        if (offset >= span->len) {
            offset -= span->len;
            continue;
        }
        char *memory = span->start + offset;
        size_t part = MIN(len, span->len - offset);
        if (span->gpu != HOST_MEMORY)
            copy_on_gpu(span->gpu, (uintptr_t)memory, bytes, part, to_memory);
        else
            memcpy(to_memory ? memory : bytes, to_memory ? bytes : memory, part);
        bytes += part;
        len -= part;
        offset = 0;
    }
}

void gather(const struct span *spans, size_t offset, char *to, size_t len) { copy(spans, offset, to, len, false); }

void scatter(const struct span *spans, size_t offset, const char *from, size_t len) {
    copy(spans, offset, (char *)from, len, true);
}
