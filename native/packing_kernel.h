/* What packing.c asks of a kernel: to pack and unpack one tile, in contiguous memory. */
#pragma once
#include <string.h>

#include "packing.h"

enum {
    LINE_BYTES = 64,
    TILE_BYTES = 4096,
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

/* `soon` is memory that the next tile will probably need. It is only prefetched, so it may be any address. */
struct Kernel {
    const char *name;
    bool (*usable)(void);
    /* Returns the packed length, or TILE_BYTES if the tile is to stay raw. It writes no more than it returns. */
    size_t (*pack)(const char *from, char *to, uintptr_t soon);
    void (*unpack)(const char *from, size_t length, char *to, uintptr_t soon);
    /* Copies whole lines to an aligned address, past the caches. `fence` must follow the last copy. */
    void (*stream)(char *to, const char *from, size_t length);
    void (*fence)(void);
};

extern const Kernel avx512_kernel, avx2_kernel, neon_kernel, plain_kernel;
