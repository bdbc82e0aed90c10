// For builds with a sanitizer. Between rounds it waits in an intercepted `read`, or with the argument `busy` allocates
// continually. With `race`, each round has a data race in t_write, and with `leak` it loses a block in t_work.
// build: gcc -O2 -g -pthread -fsanitize=thread -o $OUT $SRC
#include "target.h"
#include <pthread.h>

enum { CALL_COUNT = 20 };

static const char *mode = "";
static long counter;
static int has_written;

static void allocate_block(void) { free((void *)opaque_value((long)malloc(64))); }

TRACED long t_leaf(long x) { return opaque_value(x + 1); }

TRACED long t_work(long x) {
    allocate_block();
    if (!strcmp(mode, "leak")) t_leaf((long)malloc(77));
    return opaque_value(t_leaf(x));
}

TRACED void t_write(void) { counter++; }

TRACED void t_caller(void) {
    t_write();
    opaque_value(0);
}

static void *run_thread(void *argument) {
    t_caller();
    // A relaxed store orders the writes in time without synchronizing them.
    __atomic_store_n(&has_written, 1, __ATOMIC_RELAXED);
    return NULL;
}

static void run_round(void) {
    for (long x = 0; x < CALL_COUNT; x++) CHECK(t_work(x) == x + 1);
    pthread_t thread;
    __atomic_store_n(&has_written, 0, __ATOMIC_RELAXED);
    CHECK(!pthread_create(&thread, NULL, run_thread, NULL));
    int is_race = !strcmp(mode, "race");
    while (is_race && !__atomic_load_n(&has_written, __ATOMIC_RELAXED)) sched_yield();
    if (is_race) t_caller();
    CHECK(!pthread_join(thread, NULL));
    CALLS(t_work, CALL_COUNT);
    EDGE(t_work, t_leaf, CALL_COUNT);
    EDGE(t_caller, t_write, 1 + is_race);
}

int main(int argc, char **argv) {
    if (argc > 1) mode = argv[1];
    serve_busy(run_round, strcmp(mode, "busy") ? NULL : allocate_block);
}
