// One program in two builds, for exports and diffs. In the second, one function stalls once in 2,000 calls, one is
// renamed and one is new. A name full of markup must stay text in every format.
// build: gcc -O2 -g -ffunction-sections -Wl,--emit-relocs -o $OUT $SRC && objcopy --redefine-sym 't_markup=t_<script>&;=1' $OUT
// build: gcc -O2 -g -DSECOND -o $OUT $SRC && objcopy --redefine-sym 't_markup=t_<script>&;=1' $OUT
#include "target.h"
#include <unistd.h>

enum { REQUESTS = 16000 };

#ifdef SECOND
#define t_checksum t_digest
TRACED long t_audit(long x) { return opaque_value(x ^ 0x55); }
#endif

TRACED long t_checksum(long x) {
    for (int i = 0; i < 200; i++) x = opaque_value(x * 31 + i);
    return x;
}

TRACED long t_markup(long x) { return opaque_value(x + 1); }

TRACED long t_store(long x) {
#ifdef SECOND
    if (x % 2000 == 1999) usleep(50000);
#endif
    for (int i = 0; i < 50; i++) x = opaque_value(x + i);
    return x;
}

TRACED long t_request(long x) {
#ifdef SECOND
    opaque_value(t_audit(x));
#endif
    return opaque_value(t_checksum(x) + t_checksum(x + 1) + t_store(x) + t_markup(x));
}

static void run_round(void) {
    for (long x = 0; x < REQUESTS; x++) opaque_value(t_request(x));
    CALLS(t_request, REQUESTS);
    CALLS(t_store, REQUESTS);
}

int main(void) { serve(run_round); }
