// On a line of input, executes the program that its arguments name, with its first argument as a preloaded library. If
// that is a FIFO, the loader waits there.
// build: gcc -O2 -o $OUT $SRC
#include "target.h"

int main(int argc, char **argv) {
    CHECK(write(1, "ready\n", 6) == 6 && wait_for_go(NULL));
    CHECK(!setenv("LD_PRELOAD", argv[1], 1));
    execv(argv[2], argv + 2);
    fail("execv: errno %d", errno);
}
