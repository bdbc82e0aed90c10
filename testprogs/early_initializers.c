// Traced calls in every kind of initializer that precedes the entry point. With -DALLOCATOR, the library has a `malloc`
// that must not be called before its constructor. With the variable WAIT, that constructor waits for a line of input.
// build: gcc -O2 -shared -fPIC -DLIBRARY -Wl,-init=t_legacy_init -o $OUT.so $SRC && gcc -O2 -o $OUT $SRC $OUT.so
// build: musl-gcc -O2 -shared -fPIC -DLIBRARY -Wl,-init=t_legacy_init -o $OUT.so $SRC && musl-gcc -O2 -o $OUT $SRC $OUT.so
#include "target.h"

#ifdef LIBRARY

static int is_constructed;

TRACED long t_library(long x) { return opaque_value(x + 2); }

TRACED void t_legacy_init(void) { CHECK(t_library(1) == 3); }

__attribute__((constructor)) TRACED void t_library_constructor(void) {
    is_constructed = 1;
    CHECK(t_library(2) == 4);
    if (getenv("WAIT")) CHECK(write(1, "ready\n", 6) == 6 && wait_for_go(NULL));
}

#ifdef ALLOCATOR
void *__libc_malloc(size_t size);

void *malloc(size_t size) {
    CHECK(is_constructed);
    return __libc_malloc(size);
}
#endif

#else

long t_library(long x);

TRACED long t_main(long x) { return opaque_value(t_library(x)); }

#ifndef NO_PREINIT
TRACED void t_preinit(int argc, char **argv, char **environment) { CHECK(argc == 1 && argv + 2 == environment); }

__attribute__((section(".preinit_array"), used)) static void (*preinit)(int, char **, char **) = t_preinit;
#endif

int main(void) {
    CHECK(t_main(3) == 5);
    puts("finished");
}

#endif
