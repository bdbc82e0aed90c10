// Starts a copy of itself in each way that an argument names, one after the other. Only the copies call t_work.
// build: gcc -O2 -o $OUT $SRC
// build: gcc -O2 -static -o $OUT $SRC
// build: musl-gcc -O2 -o $OUT $SRC
#include "target.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { CALL_COUNT = 20 };

TRACED long t_work(long x) { return opaque_value(x + 1); }

static inline __attribute__((always_inline)) void execute_inline(long number, const char *path, char **arguments) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(path), "S"(arguments), "d"(environ) : "rcx", "r11", "memory");
}

static void execute(const char *method, char *path) {
    char *arguments[] = {path, strcmp(method, "computed") ? "work" : "wait", NULL};
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (!strcmp(method, "fexecve")) fexecve(file, arguments, environ);
    if (!strcmp(method, "syscall_execve")) syscall(SYS_execve, path, arguments, environ);
    if (!strcmp(method, "syscall_execveat")) syscall(SYS_execveat, file, "", arguments, environ, AT_EMPTY_PATH);
    if (!strcmp(method, "proc_self")) execv("/proc/self/exe", arguments);
    if (!strcmp(method, "inline")) execute_inline(SYS_execve, path, arguments);
    // No hook can be found for a system call whose number is not a constant.
    if (!strcmp(method, "computed")) execute_inline(opaque_value(SYS_execve - 1) + 1, path, arguments);
    if (!strcmp(method, "retry")) {
        CHECK(fexecve(-1, arguments, environ) < 0 && fexecve(0, arguments, environ) < 0);
        execv(path, arguments);
    }
    if (!strcmp(method, "execveat")) {
#ifdef __GLIBC__
#if __GLIBC_PREREQ(2, 34)
        execveat(AT_FDCWD, path, arguments, environ, 0);
#endif
#endif
        syscall(SYS_execveat, AT_FDCWD, path, arguments, environ, 0);
    }
    if (!strcmp(method, "memfd")) {
        int copy = memfd_create("copy", MFD_CLOEXEC);
        while (sendfile(copy, file, NULL, 1 << 20) > 0) {}
        fexecve(copy, arguments, environ);
    }
    fail("%s: errno %d", method, errno);
}

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "work") || !strcmp(argv[1], "wait")) {
        if (!strcmp(argv[1], "wait")) CHECK(wait_for_go(NULL));
        for (long x = 0; x < CALL_COUNT; x++) CHECK(t_work(x) == x + 1);
        return 0;
    }
    if (!strcmp(argv[1], "in_place")) execute(argv[2], argv[0]);
    for (int index = 1; index < argc; index++) {
        pid_t child = fork();
        if (child == 0) execute(argv[index], argv[0]);
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
}
