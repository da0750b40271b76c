/* Counts the polling thread's allocations by standing in for glibc's allocator. */
#include "support.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static __thread volatile unsigned long allocations;

void *malloc(size_t size)
{
    return allocations++, __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    return allocations++, __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
    return allocations++, __libc_realloc(old, size);
}

int posix_memalign(void **memory, size_t alignment, size_t size)
{
    return allocations++, (*memory = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

static void events_need_no_allocation(void)
{
    enum { BATCH = 50, ROUNDS = 200 };
    unsigned long at_start = allocations;
    struct pair pair = open_pair(CCI_CONN_ATTR_RO);
    CHECK(allocations > at_start);
    /* Queues grow to their working size at moments that depend on timing, so one clean run is the proof. */
    for (int run = 0; allocations != at_start; run++) {
        CHECK(run < 10);
        at_start = allocations;
        for (int round = 0; round < ROUNDS; round++) {
            cci_event_t *batch[BATCH];
            for (int i = 0; i < BATCH; i++)
                OK(cci_send(pair.out, "8 bytes", 8, NULL, 0));
            for (int i = 0; i < BATCH; i++)
                batch[i] = expect(pair.server, CCI_EVENT_RECV);
            for (int i = 0; i < BATCH; i++) {
                OK(cci_return_event(batch[i]));
                expect_send(pair.client, CCI_SUCCESS, 0);
            }
        }
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(events_need_no_allocation)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
