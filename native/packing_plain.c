/* The kernel for any CPU: a vector of one lane. */
#include "packing_kernel.h"

#define TARGET
typedef uint16_t Vector __attribute__((aligned(1), may_alias));

static inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }

static inline uint16_t total(Vector vector) { return vector; }

static inline uint32_t needing_patches(const Vector *row) {
    uint32_t marks = 0;
    for (int i = 0; i < ROW_VALUES; i++) marks |= (uint32_t)((row[i] & PATCH_BITS) != 0) << i;
    return marks;
}

static inline unsigned lowest_bit(uint64_t bits) { return __builtin_ctzll(bits | 1ull << 63); }

static inline void stream_line(char *to, const char *from) { memcpy(to, from, LINE_BYTES); }

#include "packing_tile.h"

static bool usable(void) { return true; }

static void fence(void) {}

const Kernel plain_kernel = {"plain", usable, pack_tile, unpack_tile, stream, fence};
