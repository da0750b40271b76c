/* Runs each case of the strict provider's self-test, or those whose names contain the argument. */
#include "rig.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define SECONDS_PER_CASE 30

static bool passes(const struct test_case *test, const char *profile_name) {
    int output = memfd_create("output", 0), status;
    pid_t child = fork();
    CHECK(output >= 0 && child >= 0);
    if (!child) {
        dup2(output, STDERR_FILENO);
        setenv("STRICT_PROVIDER_PROFILE", profile_name, 1);
        reset_hints();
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
    fprintf(stderr, "FAILED %s on %s: expected %s, got wait status %#x\n%s", test->name, profile_name,
            test->breach ?: "success", status, text);
    return false;
}

int main(int count, char **arguments) {
    int passed = 0, failed = 0;
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
    for (const struct test_case **table = (const struct test_case *[]){behaviours, breaches, NULL}; *table; table++) {
        for (const struct test_case *test = *table; test->name; test++) {
            if (count > 1 && !strstr(test->name, arguments[1])) continue;
            for (char *names = strdupa(test->profiles), *name; (name = strsep(&names, " "));)
                ++*(passes(test, name) ? &passed : &failed);
        }
    }
    printf("strict provider on libfabric %d.%d: %d passed, %d failed\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()),
           passed, failed);
    return failed || !passed;
}
