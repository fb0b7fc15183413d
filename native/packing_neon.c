/* The kernel for 64-bit Arm CPUs, which all have NEON. */
#include "packing_kernel.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET
typedef uint16_t Vector __attribute__((vector_size(16), aligned(1), may_alias));

static inline Vector larger(Vector a, Vector b) { return (Vector)vmaxq_u16((uint16x8_t)a, (uint16x8_t)b); }

static inline uint16_t total(Vector vector) { return vaddvq_u16((uint16x8_t)vector); }

/* A byte for each of 16 offsets: 0, or the bit that stands for its place among 8. */
static inline uint8x16_t marked_bytes(const Vector *half) {
    uint8x16_t high = vuzp2q_u8((uint8x16_t)half[0], (uint8x16_t)half[1]);
    return vandq_u8(vtstq_u8(high, vdupq_n_u8(PATCH_BITS >> 8)), (uint8x16_t)vdupq_n_u64(0x8040201008040201));
}

static inline uint32_t needing_patches(const Vector *row) {
    uint8x16_t sums = vpaddq_u8(marked_bytes(row), marked_bytes(row + 2));
    sums = vpaddq_u8(sums, sums);
    return vgetq_lane_u32((uint32x4_t)vpaddq_u8(sums, sums), 0);
}

static inline unsigned lowest_bit(uint64_t bits) { return __builtin_ctzll(bits | 1ull << 63); }

/* Arm's cores notice a stream of whole lines, and then stop reading the lines that it replaces. */
static inline void stream_line(char *to, const char *from) { memcpy(to, from, LINE_BYTES); }

#include "packing_tile.h"

static bool usable(void) { return true; }

static void fence(void) {}

const Kernel neon_kernel = {"neon", usable, pack_tile, unpack_tile, stream, fence};
#endif
