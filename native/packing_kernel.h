/* What packing.c asks of a kernel: to pack and unpack one tile, in contiguous memory. */
#pragma once
#include <string.h>

#include "packing.h"

enum {
    LINE_BYTES = 64,
    TILE_BYTES = 4096,
    PIECE_BYTES = 256, /* the shortest runs that are prefetched in full */
    GROUPS = 4, /* in a tile */
    ROWS = 16,  /* in a group */
    PACKED_ROWS = 11,
    ROW_VALUES = 32,
    ROW_BYTES = 2 * ROW_VALUES,
    GROUP_VALUES = ROWS * ROW_VALUES,
    BASES_AT = GROUPS * PACKED_ROWS * ROW_BYTES,
    PATCHES_AT = BASES_AT + 2 * GROUPS,
    /* Of a value's offset from its group's base: the bits that the rows keep, and those that are nearly always 0. */
    KEPT_BITS = 0x83FF,
    PATCH_BITS = 0x7C00,
};

/* Where the next tile probably lies. A kernel only prefetches these, so they may be any addresses. */
typedef struct {
    uintptr_t packed;
    uintptr_t raw[TILE_BYTES / PIECE_BYTES];
} Next;

struct Kernel {
    const char *name;
    bool (*usable)(void);
    /* Returns the packed length, or TILE_BYTES if the tile is to stay raw. It writes no more than it returns. */
    size_t (*pack)(const char *from, char *to, const Next *next);
    void (*unpack)(const char *from, size_t length, char *to, const Next *next);
    /* Copies whole lines to an aligned address, past the caches. `fence` must follow the last copy. */
    void (*stream)(char *to, const char *from, size_t length);
    void (*fence)(void);
};

extern const Kernel avx512_kernel, avx2_kernel, neon_kernel, plain_kernel;
