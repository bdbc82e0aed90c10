// Values whose location the declared types alone do not give, or whose bits are easily misread.
#include "target.h"

#define NOINLINE __attribute__((noinline))

struct pair { int left, right; };
struct large { long a, b, c, d, e; };
struct flags { unsigned low : 3; int middle : 7; unsigned long high : 40; };
typedef float float4 __attribute__((vector_size(16)));

// clang's callers do not load `request_id`, so its register keeps an older value.
TRACED long t_dead_argument(long request_id, long size) { return opaque_value(size + 1); }
// Nor do they initialize `unread`.
TRACED long t_dead_struct(struct large unread, long size) { return opaque_value(size); }
// The assignments take no instruction, so the debug information shows their effect at the entry.
TRACED long t_assigned(long first, long second, long third) {
    first = second;
    third += 5;
    return opaque_value(first + second) + opaque_value(third);
}
TRACED long double t_long_double(long value) { return opaque_value(value) / 2.0L; }
TRACED float4 t_vector(float4 lanes) { return lanes + lanes; }
TRACED __int128 t_wide(__int128 value) { return -value; }
TRACED struct pair t_pair(struct pair pair, struct flags flags) {
    opaque_value(flags.low + flags.middle + flags.high);
    return (struct pair){pair.right, pair.left};
}
TRACED int t_null(const char *text) {
    int status = opaque_value(text ? 0 : -1);
    return status;
}
// Without a prototype, the `float` is passed as a `double`.
TRACED int t_unprototyped(ratio) float ratio; { return opaque_value(2 * ratio); }
// The optimizer drops the parameter `unused` of both, and the result of the second.
NOINLINE static int t_changed(long unused, int value) { return opaque_value(-value); }
NOINLINE static long t_no_result(long unused, long value) {
    CHECK(value == 8);
    return opaque_value(value) + 1000;
}

int main(void) {
    CHECK(t_dead_argument(1001, opaque_value(64)) == 65);
    CHECK(t_dead_struct((struct large){1, 2, 3, 4, opaque_value(5)}, opaque_value(6)) == 6);
    CHECK(t_assigned(opaque_value(1), opaque_value(2), opaque_value(3)) == 12);
    CHECK(t_long_double(5) == 2.5L);
    CHECK(t_vector((float4){1, 2, 3, opaque_value(4)})[3] == 8);
    CHECK(t_wide((__int128)opaque_value(1) << 100) < 0);
    CHECK(t_pair((struct pair){1, -2}, (struct flags){5, -9, 1UL << 39}).left == -2);
    CHECK(t_null((const char *)opaque_value(0)) == -1);
    CHECK(t_unprototyped(opaque_value(3) / 2.0) == 3);
    CHECK(t_changed(opaque_value(7), opaque_value(1)) == -1);
    t_no_result(opaque_value(7), opaque_value(8));
}
