// Replaces its code, and that of its library, with a copy at the same address, as programs do to use huge pages. The
// argument says what is moved where: `anonymous`, `interior`, `all_segments`, `memfd` or `shared`. One thread sleeps in
// the moved code, in a call that a stop would disturb.
// build: gcc -O2 -shared -fPIC -DLIBRARY -o $OUT.so $SRC && gcc -O2 -pthread -o $OUT $SRC $OUT.so
// build: gcc -O2 -shared -fPIC -DLIBRARY -Wl,-z,noseparate-code -o $OUT.so $SRC && gcc -O2 -pthread -no-pie -Wl,-z,noseparate-code -o $OUT $SRC $OUT.so
// build: gcc -O2 -pthread -static -DSTATIC -o $OUT $SRC
#include "target.h"
#include <link.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#if defined LIBRARY || defined STATIC
TRACED long t_library(long x) { return opaque_value(x + 2); }
#endif

#ifndef LIBRARY
enum { PAGE_BYTES = 4096, CALL_COUNT = 20 };

long t_library(long x);
static const char *mode;

__attribute__((aligned(PAGE_BYTES))) TRACED long t_work(long x) { return opaque_value(t_library(x)) + 1; }

static int is_mode(const char *name) { return !strcmp(mode, name); }

static void move_pages(char *start, size_t size, int protection) {
    int flags = (is_mode("shared") ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS;
    char *copy;
    if (is_mode("memfd")) {
        int file = memfd_create("text", 0);
        CHECK(write(file, start, size) == (ssize_t)size);
        copy = mmap(NULL, size, protection, MAP_PRIVATE, file, 0);
        CHECK(copy != MAP_FAILED && !close(file));
    } else {
        copy = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
        CHECK(copy != MAP_FAILED);
        memcpy(copy, start, size);
        CHECK(!mprotect(copy, size, protection));
    }
    CHECK(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
}

static int move_module(struct dl_phdr_info *module, size_t size, void *context) {
    int is_program = !module->dlpi_name[0];
    if (!is_program && !strstr(module->dlpi_name, "moved_text")) return 0;
    for (int index = 0; index < module->dlpi_phnum; index++) {
        const Elf64_Phdr *segment = &module->dlpi_phdr[index];
        int is_code = segment->p_flags & PF_X;
        if (segment->p_type != PT_LOAD || !(is_code || (is_program && is_mode("all_segments")))) continue;
        uintptr_t address = module->dlpi_addr + segment->p_vaddr, start = address & -PAGE_BYTES;
        int protection = PROT_READ | (is_code ? PROT_EXEC : 0) | (segment->p_flags & PF_W ? PROT_WRITE : 0);
        move_pages((char *)start, (address + segment->p_memsz - start + PAGE_BYTES - 1) & -PAGE_BYTES, protection);
    }
    return 0;
}

static void *sleep_in_moved_code(void *argument) {
    struct epoll_event event;
    register long timeout_ms __asm__("r10") = 3600 * 1000;
    long result = SYS_epoll_wait;
    __asm__ volatile("syscall; cmp $-4096, %%rax"
                     : "+a"(result)
                     : "D"((long)argument), "S"(&event), "d"(1), "r"(timeout_ms)
                     : "rcx", "r11", "memory");
    fail("epoll_wait returned %ld", result);
}

static void run_round(void) {
    for (long x = 0; x < CALL_COUNT; x++) CHECK(t_work(x) == x + 3);
    CALLS(t_work, CALL_COUNT);
    CALLS(t_library, CALL_COUNT);
    EDGE(t_work, t_library, CALL_COUNT);
}

int main(int argc, char **argv) {
    mode = argc > 1 ? argv[1] : "anonymous";
    if (is_mode("interior")) {
        move_pages((char *)t_work, PAGE_BYTES, PROT_READ | PROT_EXEC);
    } else {
        dl_iterate_phdr(move_module, NULL);
    }
    pthread_t thread;
    if (!is_mode("shared")) CHECK(!pthread_create(&thread, NULL, sleep_in_moved_code, (void *)(long)epoll_create1(0)));
    serve(run_round);
}
#endif
