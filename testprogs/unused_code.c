// A function, a marker and a region that run, and one of each that never does.
// build: gcc -O2 -o $OUT $SRC
#include "target.h"
#include "../include/attach.h"

TRACED void used_function(void) {
    ATTACH_MARK("used_mark");
    ATTACH_BEGIN("used_region");
    opaque_value(getppid());
    ATTACH_END("used_region");
}

TRACED void unused_function(void) {
    opaque_value(getppid());
    ATTACH_MARK("unused_mark");
    opaque_value(getppid());
    ATTACH_BEGIN("unused_region");
    opaque_value(getppid());
    ATTACH_END("unused_region");
}

int main(void) { used_function(); }
