/* Just enough of libcuda.so.1 for the self-test. The bytes of device address P are kept at P + 1 MiB. */
#include <stddef.h>
#include <string.h>

#define SHADOW (1 << 20)
#define INVALID_CONTEXT 201

static _Thread_local int contexts;

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &contexts, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts++, 0; }
int cuCtxPopCurrent_v2(void **context) { return contexts-- ? 0 : INVALID_CONTEXT; }
int cuMemGetAddressRange_v2(char **start, size_t *len, char *address) { return *start = address, *len = SHADOW, 0; }
int cuPointerSetAttribute(const void *value, unsigned attribute, char *address) { return 0; }

static int copy(void *to, const void *from, size_t len) {
    if (!contexts) return INVALID_CONTEXT;
    memcpy(to, from, len);
    return 0;
}

int cuMemcpyHtoD_v2(char *to, const char *from, size_t len) { return copy(to + SHADOW, from, len); }
int cuMemcpyDtoH_v2(char *to, const char *from, size_t len) { return copy(to, from + SHADOW, len); }
