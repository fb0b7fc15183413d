/* The kernel for x86 CPUs with AVX-512. */
#include "packing_kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,bmi,popcnt")))
typedef uint16_t Vector __attribute__((vector_size(64), aligned(1), may_alias));

TARGET static inline Vector larger(Vector a, Vector b) { return (Vector)_mm512_max_epi16((__m512i)a, (__m512i)b); }

TARGET static inline uint16_t total(Vector vector) {
    __m512i all = (__m512i)vector;
    __m256i half = _mm256_add_epi16(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
    __m128i sum = _mm_add_epi16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    sum = _mm_add_epi16(sum, _mm_unpackhi_epi64(sum, sum));
    return (uint64_t)_mm_cvtsi128_si64(sum) * 0x0001000100010001 >> 48;
}

TARGET static inline uint32_t needing_patches(const Vector *row) {
    return _mm512_test_epi16_mask((__m512i)*row, _mm512_set1_epi16(PATCH_BITS));
}

TARGET static inline unsigned lowest_bit(uint64_t bits) { return _tzcnt_u64(bits); }

TARGET static inline void stream_line(char *to, const char *from) {
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
}

#include "packing_tile.h"

/* The first CPUs with AVX-512 lower their clock for it, which would slow the caller. They are those without VBMI2. */
static bool usable(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("bmi");
}

static void fence(void) { _mm_sfence(); }

const Kernel avx512_kernel = {"avx512", usable, pack_tile, unpack_tile, stream, fence};
#endif
