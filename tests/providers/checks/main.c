/* Runs, each in a process of its own, the self-test's cases for the profile in use. With an argument, it runs only
 * those whose names contain it. */
#include "rig.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define SECONDS_PER_CASE 30

static bool passes(const struct test_case *test) {
    int output = memfd_create("output", 0), status;
    pid_t child = fork();
    CHECK(output >= 0 && child >= 0);
    if (!child) {
        dup2(output, STDERR_FILENO);
        /* Some of libfabric's providers install handlers. */
        signal(SIGABRT, SIG_DFL);
        alarm(SECONDS_PER_CASE);
        test->run();
        _exit(0);
    }
    char text[4096] = "";
    CHECK(waitpid(child, &status, 0) == child && pread(output, text, sizeof text - 1, 0) >= 0);
    close(output);
    if (test->breach ? WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT && strstr(text, test->breach) : !status)
        return true;
    fprintf(stderr, "FAILED %s: expected %s, got wait status %#x\n%s", test->name, test->breach ?: "success", status,
            text);
    return false;
}

static bool has_word(const char *text, const char *word) {
    for (char *rest = strdupa(text), *next; (next = strsep(&rest, " "));)
        if (!strcmp(next, word)) return true;
    return false;
}

int main(int count, char **arguments) {
    const char *profile_name = getenv("STRICT_PROVIDER_PROFILE");
    int passed = 0, failed = 0;
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
    /* libfabric is slow to start, so that is done once. */
    reset_hints();
    CHECK(find());
    for (const struct test_case **table = (const struct test_case *[]){behaviours, breaches, NULL}; *table; table++) {
        for (const struct test_case *test = *table; test->name; test++) {
            if (!has_word(test->profiles, profile_name) || (count > 1 && !strstr(test->name, arguments[1]))) continue;
            if (fi_version() < test->min_library)
                printf("skipped %s: it needs a later libfabric\n", test->name);
            else
                ++*(passes(test) ? &passed : &failed);
        }
    }
    printf("%s on libfabric %d.%d: %d passed, %d failed\n", profile_name, FI_MAJOR(fi_version()),
           FI_MINOR(fi_version()), passed, failed);
    return failed || (!passed && count == 1);
}
