// Prints a line, and calls t_work as often as argv[1] says.
// build: gcc -O2 -o $OUT $SRC
#include "target.h"

TRACED long t_work(long x) { return opaque_value(x + 1); }

int main(int argc, char **argv) {
    CHECK(argc == 2);
    puts("output of the command");
    fflush(stdout);
    for (long index = 0; index < atol(argv[1]); index++) CHECK(t_work(index) == index + 1);
}
