// One function whose parameters need type definitions and location lists, and a stack that needs unwind rules.
#include "target.h"

namespace shapes {
struct Pair {
    enum Side { LEFT, RIGHT };
    int left, right;
    Side side : 2;
};
struct Nested { Pair pair; };
}

static inline __attribute__((always_inline)) long inlined_read(char *buffer) { return opaque_value(read(0, buffer, 1)); }

TRACED long t_add(long base, shapes::Nested nested) {
    return opaque_value(base + nested.pair.left + nested.pair.right + nested.pair.side);
}

TRACED long wait_for_input(char *buffer) { return opaque_value(inlined_read(buffer)); }

TRACED long leave_return_addresses(int depth) {
    char buffer[128];
    return opaque_value(opaque_value((long)buffer) + (depth ? leave_return_addresses(depth - 1) : 0));
}

// The uninitialized buffer holds stale return addresses, which mislead a scan of the stack.
TRACED long serve_requests() {
    char buffer[1024];
    return opaque_value(wait_for_input(buffer));
}

int main() {
    CHECK(t_add(opaque_value(10), {{(int)opaque_value(1), -2, (shapes::Pair::Side)opaque_value(1)}}) == 10);
    CHECK(write(1, "ready\n", 6) == 6);
    leave_return_addresses(opaque_value(5));
    CHECK(serve_requests() == 0);
}
