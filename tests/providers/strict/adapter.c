/* A thread for each endpoint plays the adapter, which moves bytes whether or not the program polls. */
#include "strict.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#define LONGEST_SLEEP_US 500000
/* A real adapter has sent an injected message almost at once. This one may need a moment after fi_close is called. */
#define LINGER_US 200000

uint64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
}

bool one_in_four(struct endpoint *endpoint) { return rand_r(&endpoint->seed) % 4 == 0; }

static void received(void *endpoint, uint64_t link, const struct header *header, const char *bytes) {
    if (header->kind)
        take_request(endpoint, link, header, bytes);
    else
        take_answer(endpoint, header, bytes);
}

static void lost(void *endpoint, uint64_t link) {
    drop_partial_message(endpoint, link);
    fail_transmits(endpoint, link);
}

static bool is_sending(const struct endpoint *endpoint) {
    struct operation *operation;
    TAILQ_FOREACH(operation, &endpoint->transmits, in_endpoint)
        if (operation->kind == FI_SEND && !operation->abandoned) return true;
    return false;
}

static void *run(void *argument) {
    struct endpoint *endpoint = argument;
    uint64_t stop_time = UINT64_MAX;
    for (;;) {
        uint64_t wake_time;
        int descriptors[2];
        {
            LOCK(endpoint->domain);
            wire_progress(endpoint->wire);
            uint64_t next_start = transmit(endpoint), next_landing = land_late_writes(endpoint);
            wire_flush(endpoint->wire);
            if (endpoint->stopping) {
                stop_time = MIN(stop_time, microseconds() + LINGER_US);
                if (!is_sending(endpoint) || microseconds() >= stop_time) return NULL;
            }
            wake_time = wire_may_sleep(endpoint->wire, descriptors) ? MIN(stop_time, MIN(next_start, next_landing)) : 0;
        }
        uint64_t now = microseconds(), sleep = wake_time > now ? MIN(wake_time - now, LONGEST_SLEEP_US) : 0;
        struct pollfd watched[] = {
            {endpoint->doorbell, POLLIN, 0}, {descriptors[0], POLLIN, 0}, {descriptors[1], POLLIN, 0}};
        ppoll(watched, 3, &(struct timespec){.tv_nsec = sleep * 1000}, NULL);
        if (watched[0].revents) eventfd_read(endpoint->doorbell, &(eventfd_t){0});
    }
}

int start_adapter(struct endpoint *endpoint) {
    if ((endpoint->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) return -errno;
    int status = wire_open((struct wire_owner){endpoint, received, lost}, &endpoint->wire);
    if (!status) {
        /* The thread inherits the mask, and so takes none of the program's signals. */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        status = -pthread_create(&endpoint->adapter, NULL, run, endpoint);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (status)
            wire_close(endpoint->wire);
        else
            pthread_setname_np(endpoint->adapter, "strict-adapter");
    }
    if (status) close(endpoint->doorbell);
    return status;
}

void stop_adapter(struct endpoint *endpoint) {
    {
        LOCK(endpoint->domain);
        endpoint->stopping = true;
    }
    eventfd_write(endpoint->doorbell, 1);
    pthread_join(endpoint->adapter, NULL);
    LOCK(endpoint->domain);
    wire_close(endpoint->wire);
    close(endpoint->doorbell);
    endpoint->rx_queue->endpoints--;
    endpoint->rx_queue = NULL;
}
