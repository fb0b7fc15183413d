/* The kernel for x86 CPUs with AVX2. */
#include "packing_kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi,popcnt")))
typedef uint16_t Vector __attribute__((vector_size(32), aligned(1), may_alias));

TARGET static inline Vector larger(Vector a, Vector b) { return (Vector)_mm256_max_epi16((__m256i)a, (__m256i)b); }

TARGET static inline uint16_t total(Vector vector) {
    __m128i sum = _mm_add_epi16(_mm256_castsi256_si128((__m256i)vector), _mm256_extracti128_si256((__m256i)vector, 1));
    sum = _mm_add_epi16(sum, _mm_unpackhi_epi64(sum, sum));
    return (uint64_t)_mm_cvtsi128_si64(sum) * 0x0001000100010001 >> 48;
}

TARGET static inline uint32_t needing_patches(const Vector *row) {
    /* Narrowing saturates any of PATCH_BITS to 255, and leaves the quarters in the order 0, 2, 1, 3. */
    __m256i bytes = _mm256_packus_epi16((__m256i)(row[0] & PATCH_BITS), (__m256i)(row[1] & PATCH_BITS));
    return _mm256_movemask_epi8(_mm256_permute4x64_epi64(bytes, 0xD8));
}

TARGET static inline unsigned lowest_bit(uint64_t bits) { return _tzcnt_u64(bits); }

TARGET static inline void stream_line(char *to, const char *from) {
    _mm256_stream_si256((__m256i *)to, _mm256_loadu_si256((const __m256i *)from));
    _mm256_stream_si256((__m256i *)to + 1, _mm256_loadu_si256((const __m256i *)from + 1));
}

#include "packing_tile.h"

static bool usable(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi"); }

static void fence(void) { _mm_sfence(); }

const Kernel avx2_kernel = {"avx2", usable, pack_tile, unpack_tile, stream, fence};
#endif
