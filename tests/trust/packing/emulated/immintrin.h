/* In place of the compiler's header, this lets any x86 CPU run a kernel: SIMDe does what its intrinsics would. */
#include <assert.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#define target(instructions) unused
#define __builtin_cpu_supports(feature) 1

/* Some versions of SIMDe lack these. */
#undef _tzcnt_u64
#define _tzcnt_u64(bits) ((bits) ? __builtin_ctzll(bits) : 64)
#undef _mm512_stream_si512
#define _mm512_stream_si512(to, line) (assert((uintptr_t)(to) % 64 == 0), _mm512_storeu_si512(to, line))
