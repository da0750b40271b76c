/* cxi keeps the pages of every range that it has mapped, until it hears that they are gone. It hears only of libc's calls.
 * We hear of those when we are preloaded, except from malloc, so this is only for programs that register their own mappings. */
#include "strict.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_RANGES 256

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct iovec ranges[MOST_RANGES];
static size_t count;

void check_cached_mappings(void) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++)
        REQUIRE(is_mapped(ranges[i].iov_base, ranges[i].iov_len),
                "memory was unmapped behind libc's back, so cxi would use its old pages for the next region there");
    pthread_mutex_unlock(&lock);
}

void cache_mapping(const char *start, size_t len) {
    check_cached_mappings();
    pthread_mutex_lock(&lock);
    if (count < MOST_RANGES) ranges[count++] = (struct iovec){(void *)start, len};
    pthread_mutex_unlock(&lock);
}

__attribute__((visibility("default"))) int munmap(void *start, size_t len) {
    pthread_mutex_lock(&lock);
    for (size_t i = count; i--;)
        if (ranges[i].iov_base < start + len && start < ranges[i].iov_base + ranges[i].iov_len)
            ranges[i] = ranges[--count];
    pthread_mutex_unlock(&lock);
    return syscall(SYS_munmap, start, len);
}
