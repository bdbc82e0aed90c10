// Functions with two names. The second variant gives them separate code, and the third has the linker fold them.
// build: gcc -O2 -DALIAS -o $OUT $SRC
// build: gcc -O2 -o $OUT $SRC
// build: clang-19 -O2 -ffunction-sections -fuse-ld=lld-19 -Wl,--icf=all -o $OUT $SRC
#include "target.h"

TRACED long count_apples(long value) { return opaque_value(value + 1); }

#ifdef ALIAS
long count_pears(long value) __attribute__((alias("count_apples")));
#else
TRACED long count_pears(long value) { return opaque_value(value + 1); }
#endif

int main(void) {
    CHECK(count_apples(opaque_value(1)) == 2);
    CHECK(count_pears(opaque_value(2)) == 3);
}
