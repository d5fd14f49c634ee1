/* Lets libFuzzer follow code that GCC compiled. GCC calls a function in each basic block; libFuzzer wants counters. */

#include <stdint.h>

enum { COUNTERS = 1 << 16 }; /* blocks that lie this far apart share one */

void __sanitizer_cov_8bit_counters_init(uint8_t *start, uint8_t *stop);
void __sanitizer_cov_pcs_init(const uintptr_t *start, const uintptr_t *stop);

static uint8_t counters[COUNTERS];
static uintptr_t places[2 * COUNTERS]; /* libFuzzer counts an edge only if it has an entry here */

__attribute__((visibility("hidden"))) void __sanitizer_cov_trace_pc(void)
{
    counters[((uintptr_t)__builtin_return_address(0) - (uintptr_t)counters) % COUNTERS]++;
}

__attribute__((constructor)) static void announce(void)
{
    __sanitizer_cov_8bit_counters_init(counters, counters + COUNTERS);
    __sanitizer_cov_pcs_init(places, places + 2 * COUNTERS);
}
