/* A stand-in for libcuda.so.1, with two GPUs, or as many as STAND_IN_GPUS says.
 *
 * It is as unhelpful as the real one may be. A GPU's addresses fault if the processor touches them. Queued work is done
 * only when somebody waits for its stream, after a delay, and the copies of a batch run backwards. A misuse that the
 * real driver would leave undefined aborts. So does any call after its own exit handler has run. As on WSL2, a batch that is
 * given registered host memory ruins the context. The functions named stand_in_* let a test stall or fail it, and count. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef NVIDIA_HEADER
#include <cuda.h>
#else
#include "stand_in.h"
#endif

enum { GPUS = 2, MOST_BLOCKS = 4096, DELAY_US = 300, CHUNK = 64 << 10, LARGEST_BATCH = 4096 };
static const size_t GPU_SIZE = (size_t)16 << 30;

enum kind { DEVICE = 1, MANAGED, PINNED };

struct block {
    enum kind kind;
    /* `len` addresses, of which the first `mapped` have the memory at `bytes`. */
    CUdeviceptr start;
    size_t len, mapped;
    char *bytes;
    int gpu;
    unsigned sync_memops;
    size_t queued;
    /* Where a chunk of the mapped part has been unmapped, or zero. */
    CUdeviceptr hole;
    /* It is pinned by cuMemHostRegister, so the GPU has another address for it. */
    bool is_registered;
};

/* A copy, or with no source a fill. */
struct work {
    struct block *to_block, *from_block;
    char *to, *from;
    size_t len;
    unsigned char value;
};

struct CUstream_st {
    struct work *queue;
    size_t count;
    bool is_default;
};

struct CUctx_st {
    int count;
    struct CUstream_st default_stream;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t resumed = PTHREAD_COND_INITIALIZER;
static pid_t started_in;
static int gpus;
static struct CUctx_st contexts[GPUS];
static struct block blocks[MOST_BLOCKS];
static size_t blocks_used;
static __thread CUcontext stack[16];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;
static bool is_stalled, is_capturing, is_ruined;
static _Atomic bool has_exited;
static long waits_to_fail, copy_calls, queued, streams, pinned_bytes, pageable_copies, unrelaxed_copies;

static void misuse(const char *what)
{
    fprintf(stderr, "the CUDA stand-in was misused: %s\n", what);
    abort();
}

static void unlock(int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define STARTED \
    if (started_in && started_in != getpid()) misuse("a call in a forked child"); \
    if (has_exited) misuse("a call after the driver's exit handler"); \
    LOCKED; \
    if (!started_in) return CUDA_ERROR_NOT_INITIALIZED
#define IN_CONTEXT \
    STARTED; \
    if (!depth || !stack[depth - 1]->count) return CUDA_ERROR_INVALID_CONTEXT; \
    if (is_ruined) return CUDA_ERROR_ILLEGAL_ADDRESS
/* For the calls that spoil a graph which another thread is capturing. */
#define UNSAFE_IN_CAPTURE \
    IN_CONTEXT; \
    if (is_capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

static struct block *block_at(CUdeviceptr address)
{
    for (struct block *block = blocks; block < blocks + blocks_used; block++)
        if (block->kind && address - block->start < block->len) return block;
    return NULL;
}

static bool is_mapped(const struct block *block, CUdeviceptr address, size_t len)
{
    bool meets_hole = block->hole && address < block->hole + CHUNK && block->hole < address + len;
    return block->kind && address - block->start + len <= block->mapped && !meets_hole;
}

static void add_block(struct block new)
{
    struct block *block = blocks;
    while (block < blocks + blocks_used && block->kind) block++;
    if (block == blocks + MOST_BLOCKS) misuse("too many allocations");
    blocks_used += block == blocks + blocks_used;
    *block = new;
}

/* Where a range's bytes really are, or NULL if it runs out of its block. */
static char *resolve(CUdeviceptr address, size_t len, struct block **found)
{
    struct block *block = *found = block_at(address);
    if (!block) return (char *)address;
    return is_mapped(block, address, len) ? block->bytes + (address - block->start) : NULL;
}

static bool is_on_gpu(struct block *block) { return block && block->kind != PINNED; }

static CUstream stream_of(CUstream stream) { return (size_t)stream <= 2 ? &stack[depth - 1]->default_stream : stream; }

static void enqueue(CUstream stream, struct work work)
{
    stream->queue = realloc(stream->queue, (stream->count + 1) * sizeof work);
    stream->queue[stream->count++] = work;
    queued++;
    work.to_block ? work.to_block->queued++ : 0;
    work.from_block ? work.from_block->queued++ : 0;
}

static bool plan_copy(CUdeviceptr to, CUdeviceptr from, size_t len, struct work *work)
{
    work->to = resolve(to, len, &work->to_block);
    work->from = resolve(from, len, &work->from_block);
    work->len = len;
    return work->to && work->from && (is_on_gpu(work->to_block) || is_on_gpu(work->from_block));
}

static void enqueue_copy(CUstream stream, struct work work)
{
    pageable_copies += !work.to_block || !work.from_block;
    unrelaxed_copies += capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    enqueue(stream_of(stream), work);
}

static void run(CUstream stream, bool succeeds)
{
    for (struct work *work = stream->queue; work < stream->queue + stream->count; work++) {
        if (succeeds) work->from ? memcpy(work->to, work->from, work->len) : memset(work->to, work->value, work->len);
        work->to_block ? work->to_block->queued-- : 0;
        work->from_block ? work->from_block->queued-- : 0;
        queued--;
    }
    stream->count = 0;
}

static CUresult allocate(CUdeviceptr *address, size_t len, size_t mapped, enum kind kind)
{
    if (!len) return CUDA_ERROR_INVALID_VALUE;
    if (len > GPU_SIZE) return CUDA_ERROR_OUT_OF_MEMORY;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, flags, -1, 0);
    char *start = kind != DEVICE ? bytes : mmap(NULL, len, PROT_NONE, flags, -1, 0);
    if (bytes == MAP_FAILED || start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    memset(bytes, 0xa5, len < 4096 ? len : 4096);
    *address = (CUdeviceptr)start;
    add_block((struct block){kind, *address, len, mapped, bytes, stack[depth - 1] - contexts, 0, 0, 0, false});
    return CUDA_SUCCESS;
}

static void at_exit(void) { has_exited = true; }

CUresult cuInit(unsigned flags)
{
    if (started_in && started_in != getpid()) misuse("a call in a forked child");
    LOCKED;
    gpus = getenv("STAND_IN_GPUS") ? atoi(getenv("STAND_IN_GPUS")) : GPUS;
    if (flags || gpus > GPUS) return CUDA_ERROR_INVALID_VALUE;
    if (gpus && !started_in) atexit(at_exit);
    started_in = gpus ? getpid() : 0;
    return gpus ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **text)
{
    *text = NULL;
#define NAME(code) *text = error == code ? #code : *text
    NAME(CUDA_ERROR_INVALID_VALUE), NAME(CUDA_ERROR_OUT_OF_MEMORY), NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_DEVICE), NAME(CUDA_ERROR_INVALID_CONTEXT), NAME(CUDA_ERROR_ECC_UNCORRECTABLE);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS), NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    CUresult result = cuGetErrorName(error, text);
    *text = *text ? "the stand-in refuses" : NULL;
    return result;
}

CUresult cuDeviceGetCount(int *count)
{
    STARTED;
    *count = gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    STARTED;
    /* A handle need not equal its ordinal. */
    *device = ordinal + 100;
    return ordinal >= 0 && ordinal < gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUcontext context_of(CUdevice device)
{
    if (device < 100 || device >= 100 + gpus) misuse("a device that cuDeviceGet did not give");
    return &contexts[device - 100];
}

CUresult cuDeviceGetName(char *name, int len, CUdevice device)
{
    STARTED;
    snprintf(name, len, "Stand-in GPU %d", (int)(context_of(device) - contexts));
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    STARTED;
    *context = context_of(device);
    (*context)->count++;
    (*context)->default_stream.is_default = true;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    STARTED;
    if (!context_of(device)->count--) misuse("a release of a context that is not retained");
    for (struct block *block = blocks; block < blocks + blocks_used && !context_of(device)->count; block++)
        if (block->kind && block->gpu == device - 100) misuse("the end of a context that still has memory");
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    STARTED;
    if (depth == 16) misuse("contexts that are never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    STARTED;
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    STARTED;
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address)
{
    STARTED;
    struct block *found = block_at(address), block = found ? *found : (struct block){.gpu = -2};
    for (unsigned at = 0; at < count; at++) {
        switch (attributes[at]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(unsigned *)values[at] = !found ? 0 : block.kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
            break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)values[at] = block.kind == MANAGED; break;
        case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: *(unsigned *)values[at] = block.sync_memops; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)values[at] = block.gpu; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)values[at] = block.start; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)values[at] = block.len; break;
        case CU_POINTER_ATTRIBUTE_MAPPED: *(unsigned *)values[at] = is_mapped(&block, address, 1); break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

/* Reserved addresses are mapped in chunks, and this gives only one of them. */
CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *len, CUdeviceptr address)
{
    IN_CONTEXT;
    struct block *block = block_at(address);
    if (!block || !is_mapped(block, address, 1)) return CUDA_ERROR_NOT_FOUND;
    *len = block->mapped == block->len ? block->len : CHUNK;
    *start = address - (address - block->start) % *len;
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    IN_CONTEXT;
    struct block *block = block_at(address);
    if (!block || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) return CUDA_ERROR_INVALID_VALUE;
    if (block->mapped != block->len) return CUDA_ERROR_NOT_SUPPORTED;
    block->sync_memops = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t len)
{
    UNSAFE_IN_CAPTURE;
    return allocate(address, len, len, DEVICE);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t len, unsigned flags)
{
    IN_CONTEXT;
    return flags ? allocate(address, len, len, MANAGED) : CUDA_ERROR_INVALID_VALUE;
}

static CUresult remove_block(CUdeviceptr address, bool is_pinned)
{
    struct block *block = block_at(address);
    if (!block || block->start != address || (block->kind == PINNED) != is_pinned) return CUDA_ERROR_INVALID_VALUE;
    if (block->queued) misuse("memory was freed while a copy used it");
    if (is_pinned) pinned_bytes -= block->len;
    /* A GPU's addresses stay reserved, so that a late use of them faults. */
    if (!block->is_registered) munmap(block->bytes, block->len);
    block->kind = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    UNSAFE_IN_CAPTURE;
    return remove_block(address, false);
}

CUresult cuMemHostRegister_v2(void *start, size_t len, unsigned flags)
{
    IN_CONTEXT;
    if (flags || block_at((CUdeviceptr)start)) return CUDA_ERROR_INVALID_VALUE;
    add_block((struct block){PINNED, (CUdeviceptr)start, len, len, start, stack[depth - 1] - contexts, 0, 0, 0, true});
    pinned_bytes += len;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start)
{
    IN_CONTEXT;
    return remove_block((CUdeviceptr)start, true);
}

CUresult cuMemHostAlloc(void **start, size_t len, unsigned flags)
{
    UNSAFE_IN_CAPTURE;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (getenv("STAND_IN_CANNOT_PIN")) return CUDA_ERROR_OUT_OF_MEMORY;
    CUdeviceptr address = 0;
    CUresult result = allocate(&address, len, len, PINNED);
    *start = (void *)address;
    pinned_bytes += result == CUDA_SUCCESS ? len : 0;
    return result;
}

CUresult cuMemFreeHost(void *start)
{
    UNSAFE_IN_CAPTURE;
    return remove_block((CUdeviceptr)start, true);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    IN_CONTEXT;
    if (flags != CU_STREAM_NON_BLOCKING) misuse("a stream that waits for the program's default stream");
    *stream = calloc(1, sizeof **stream);
    streams++;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    IN_CONTEXT;
    if (stream->count) misuse("a stream was destroyed with work that nobody waited for");
    free(stream->queue);
    free(stream);
    streams--;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    usleep(DELAY_US);
    UNSAFE_IN_CAPTURE;
    stream = stream_of(stream);
    while (is_stalled && stream->count && !stream->is_default) pthread_cond_wait(&resumed, &lock);
    bool fails = stream->count && waits_to_fail > 0;
    waits_to_fail -= fails;
    run(stream, !fails);
    return fails ? CUDA_ERROR_ECC_UNCORRECTABLE : CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t len, CUstream stream)
{
    IN_CONTEXT;
    struct work work = {.len = len, .value = value};
    work.to = resolve(address, len, &work.to_block);
    if (!work.to || !is_on_gpu(work.to_block)) return CUDA_ERROR_INVALID_VALUE;
    enqueue(stream_of(stream), work);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream)
{
    IN_CONTEXT;
    struct work work;
    copy_calls++;
    if (!plan_copy(to, from, len, &work)) return CUDA_ERROR_INVALID_VALUE;
    enqueue_copy(stream, work);
    return CUDA_SUCCESS;
}

/* It runs on the default stream, so like a kernel there it does not wait for a non-blocking one. */
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t len)
{
    IN_CONTEXT;
    struct work work;
    if (!plan_copy(to, from, len, &work)) return CUDA_ERROR_INVALID_VALUE;
    enqueue(stream_of(NULL), work);
    run(stream_of(NULL), true);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t len) { return cuMemcpy(to, (CUdeviceptr)from, len); }
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t len) { return cuMemcpy((CUdeviceptr)to, from, len); }

#if CUDA_VERSION >= 12080
static CUresult copy_batch(CUdeviceptr *to, CUdeviceptr *from, size_t *lens, size_t count, CUmemcpyAttributes *attributes,
                           size_t *firsts, size_t attribute_count, CUstream stream)
{
    IN_CONTEXT;
    struct work work;
    copy_calls++;
    if ((size_t)stream < 2 || attribute_count != 1 || firsts[0] != 0 ||
        attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
        return CUDA_ERROR_INVALID_VALUE;
    if (count > LARGEST_BATCH) misuse("a batch so large that the real driver might hang");
    for (size_t at = 0; at < count; at++) {
        if (!plan_copy(to[at], from[at], lens[at], &work)) return CUDA_ERROR_INVALID_VALUE;
        struct block *host = is_on_gpu(work.to_block) ? work.from_block : work.to_block;
        is_ruined |= host && host->is_registered;
    }
    while (count--) {
        plan_copy(to[count], from[count], lens[count], &work);
        enqueue_copy(stream, work);
    }
    return CUDA_SUCCESS;
}
#endif

#if CUDA_VERSION >= 13000
CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *to, CUdeviceptr *from, size_t *lens, size_t count,
                               CUmemcpyAttributes *attributes, size_t *firsts, size_t attribute_count, CUstream stream)
{
    return copy_batch(to, from, lens, count, attributes, firsts, attribute_count, stream);
}
#elif CUDA_VERSION >= 12080
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *lens, size_t count, CUmemcpyAttributes *attributes,
                            size_t *firsts, size_t attribute_count, size_t *failed, CUstream stream)
{
    *failed = -1;
    return copy_batch(to, from, lens, count, attributes, firsts, attribute_count, stream);
}
#endif

/* Reserves `len` addresses and backs only the first `mapped`, as an allocator that grows in place does. */
CUresult stand_in_reserve(CUdeviceptr *address, size_t len, size_t mapped)
{
    IN_CONTEXT;
    return allocate(address, len, mapped, DEVICE);
}

/* Unmaps one chunk in the middle of reserved addresses. */
CUresult stand_in_unmap(CUdeviceptr address)
{
    IN_CONTEXT;
    block_at(address)->hole = address;
    return CUDA_SUCCESS;
}

/* While it is on, another thread is capturing a graph in the global mode. */
CUresult stand_in_capture(int on)
{
    LOCKED;
    is_capturing = on;
    return CUDA_SUCCESS;
}

/* Makes two allocations that lie side by side out of one. */
CUresult stand_in_split(CUdeviceptr address)
{
    IN_CONTEXT;
    struct block *first = block_at(address), second = *first;
    first->len = first->mapped = address - first->start;
    second.start = address, second.bytes += first->len, second.len = second.mapped = second.len - first->len;
    add_block(second);
    return CUDA_SUCCESS;
}

/* While it is on, no work on a created stream finishes. */
void stand_in_stall(int on)
{
    LOCKED;
    is_stalled = on;
    pthread_cond_broadcast(&resumed);
}

/* The work of the next `count` waits is lost, and they return an error. */
void stand_in_fail(long count)
{
    LOCKED;
    waits_to_fail = count;
}

long stand_in_count(const char *name)
{
    LOCKED;
    long context_counts = contexts[0].count + contexts[1].count, allocations = 0;
    for (size_t at = 0; at < blocks_used; at++) allocations += is_on_gpu(&blocks[at]) && blocks[at].kind;
#define COUNT(counter) if (!strcmp(name, #counter)) return counter
    COUNT(copy_calls); COUNT(queued); COUNT(streams); COUNT(pinned_bytes); COUNT(pageable_copies);
    COUNT(unrelaxed_copies); COUNT(context_counts); COUNT(allocations);
    misuse("an unknown counter");
    return 0;
}
