// Signal handlers on alternate stacks leave by a jump, which abandons their calls and some interrupted ones.
// build: gcc -O2 -pthread -o $OUT $SRC
// build: gcc -O2 -D_FORTIFY_SOURCE=2 -pthread -o $OUT $SRC
// build: musl-gcc -O2 -o $OUT $SRC
#include "target.h"
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { STACK_BYTES = 128 * 1024, GAP_BYTES = 16 << 20, REPEAT_COUNT = 3 };

static sigjmp_buf jump_buffer;
static volatile int uses_context, has_jumped;
static long jump_count;
#ifdef __GLIBC__
static ucontext_t jump_context;
enum { JUMP_KINDS = 2 };
#else
enum { JUMP_KINDS = 1 };
#endif

TRACED void t_leave(void) {
    has_jumped = 1;
#ifdef __GLIBC__
    if (uses_context) setcontext(&jump_context);
#endif
    siglongjmp(jump_buffer, 1);
}

TRACED void t_in_handler(void) { t_leave(); opaque_value(0); }
TRACED void t_handler(int signal) { t_in_handler(); opaque_value(0); }
OPAQUE static void untraced_handler(int signal) { t_in_handler(); opaque_value(0); }
TRACED void t_interrupted(int signal) { opaque_value(raise(signal)); }
TRACED long t_after(long x) { return opaque_value(x + 1); }
TRACED long t_after_unrooted(long x) { return opaque_value(x + 1); }

// Its callee lies deeper than the abandoned frames did.
OPAQUE static void call_deeper(long (*callee)(long)) {
    volatile char padding[1024];
    padding[0] = 1;
    CHECK(callee(padding[0]) == 2);
}

OPAQUE static void jump_once(int signal, int is_interrupted_traced, long (*after)(long)) {
    has_jumped = 0;
#ifdef __GLIBC__
    if (uses_context) CHECK(!getcontext(&jump_context));
#endif
    if (!uses_context) (void)sigsetjmp(jump_buffer, 1);
    if (!has_jumped) is_interrupted_traced ? t_interrupted(signal) : (void)raise(signal);
    CHECK(has_jumped);
    jump_count++;
    call_deeper(after);
}

OPAQUE static void jump_in_all_ways(long (*after)(long)) {
    for (int index = 0; index < REPEAT_COUNT * 4 * JUMP_KINDS; index++) {
        uses_context = index / 4 % JUMP_KINDS;
        jump_once(index & 1 ? SIGUSR1 : SIGUSR2, index & 2, after);
    }
}

TRACED void t_root(void) { jump_in_all_ways(t_after); opaque_value(0); }

static void *run_on_signal_stack(void *stack) {
    CHECK(!sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = STACK_BYTES}, NULL));
    jump_in_all_ways(t_after_unrooted);
    t_root();
    CHECK(!sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
    return NULL;
}

static void run_in_thread(char *thread_stack, char *signal_stack) {
    pthread_t thread;
    pthread_attr_t attributes;
    CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstack(&attributes, thread_stack, STACK_BYTES));
    CHECK(!pthread_create(&thread, &attributes, run_on_signal_stack, signal_stack) && !pthread_join(thread, NULL));
}

static void run_round(void) {
    static char below[STACK_BYTES];
    char above[STACK_BYTES];
    jump_count = 0;
    run_on_signal_stack(above);
    run_on_signal_stack(below);
    char *mapping = mmap(NULL, GAP_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mapping != MAP_FAILED);
    run_in_thread(mapping, mapping + STACK_BYTES);
    run_in_thread(mapping, mapping + GAP_BYTES);
    CHECK(!munmap(mapping, GAP_BYTES + STACK_BYTES));
    CALLS(t_root, 4);
    CALLS(t_handler, jump_count / 2);
    CALLS(t_interrupted, jump_count / 2);
    CALLS(t_in_handler, jump_count);
    CALLS(t_leave, jump_count);
    CALLS(t_after, jump_count / 2);
    CALLS(t_after_unrooted, jump_count / 2);
}

int main(void) {
    CHECK(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = t_handler, .sa_flags = SA_ONSTACK}, NULL));
    CHECK(!sigaction(SIGUSR2, &(struct sigaction){.sa_handler = untraced_handler, .sa_flags = SA_ONSTACK}, NULL));
    serve(run_round);
}
