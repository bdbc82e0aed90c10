// Jobs for the diff benchmark. Usage: diff_workloads WORKLOAD PERCENT, where one function does PERCENT of its usual work.
// build: gcc -O2 -pthread -o $OUT $SRC
#include "target.h"
#include <fcntl.h>
#include <pthread.h>

static long work_percent;

static inline __attribute__((always_inline)) long mix(long value, long step_count) {
    for (long step = 0; step < step_count; step++) value = opaque_value(value * 31 + (value >> 7));
    return value;
}

// short_calls: calls of under a microsecond beneath one long call.
TRACED long t_parse(long value) { return mix(value, 300); }
TRACED long t_checksum(long value) { return mix(value, 4 * work_percent); }
TRACED long t_request(long value) { return mix(t_parse(value) + t_checksum(value), 100); }
TRACED void t_serve(void) {
    for (long index = 0; index < 50000; index++) opaque_value(t_request(index));
}

// long_calls: each call is longer than a time slice.
TRACED long t_render(long value) { return mix(value, 60000 * work_percent); }
TRACED long t_encode(long value) { return mix(value, 2000000); }
static void run_long_calls(void) {
    for (long index = 0; index < 50; index++) opaque_value(t_encode(t_render(index)));
}

// uneven_calls: durations from nothing to a millisecond, between sleeps.
TRACED long t_query(long size) { return mix(size, size * size * work_percent); }
TRACED void t_wait(void) { usleep(100); }
static void run_uneven_calls(void) {
    for (long index = 0; index < 500; index++) {
        opaque_value(t_query(index * 37 % 100));
        t_wait();
    }
}

// word_index: two threads that format, hash, sort and write words, with the C library and system calls.
enum { WORD_COUNT = 64, WORD_BYTES = 24, BATCH_COUNT = 600 };
typedef char Word[WORD_BYTES];

TRACED void t_format(Word word, long number) { snprintf(word, WORD_BYTES, "%lx-%ld", number * 2654435761, number % 977); }
TRACED long t_hash(const Word word) {
    unsigned long hash = 0;
    for (long index = 0; index < 5 * work_percent; index++) hash = (hash ^ word[index % 8]) * 1099511628211;
    return opaque_value(hash);
}
static int compare_words(const void *left, const void *right) { return strcmp(left, right); }
TRACED void t_sort(Word *words) {
    qsort(words, WORD_COUNT, sizeof(Word), compare_words);
    opaque_value(0);
}
TRACED void t_write(int descriptor, Word *words) {
    for (int index = 0; index < WORD_COUNT; index += 4) CHECK(write(descriptor, words[index], WORD_BYTES) == WORD_BYTES);
}
TRACED void t_index_batch(int descriptor, long batch) {
    Word *words = calloc(WORD_COUNT, sizeof(Word));
    for (int index = 0; index < WORD_COUNT; index++) {
        t_format(words[index], batch * WORD_COUNT + index);
        opaque_value(t_hash(words[index]));
    }
    t_sort(words);
    t_write(descriptor, words);
    free(words);
    opaque_value(0);
}
static void *index_words(void *unused) {
    int descriptor = open("/dev/null", O_WRONLY);
    for (long batch = 0; batch < BATCH_COUNT; batch++) t_index_batch(descriptor, batch);
    return unused;
}
static void run_word_index(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, index_words, NULL) == 0);
    index_words(NULL);
    CHECK(pthread_join(thread, NULL) == 0);
}

int main(int argument_count, char **arguments) {
    CHECK(argument_count == 3);
    work_percent = atol(arguments[2]);
    if (!strcmp(arguments[1], "short_calls")) t_serve();
    else if (!strcmp(arguments[1], "long_calls")) run_long_calls();
    else if (!strcmp(arguments[1], "uneven_calls")) run_uneven_calls();
    else if (!strcmp(arguments[1], "word_index")) run_word_index();
    else fail("no workload is named %s", arguments[1]);
}
