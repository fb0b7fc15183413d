/* The body of every kernel. Each value stays in its lane, so the same operators serve vectors of any width.
 *
 * The file that includes this one defines:
 *   TARGET                  the attribute that allows its instructions
 *   Vector                  16-bit lanes, with no alignment
 *   larger(a, b)            the maximum of each lane, for values under 0x8000
 *   total(vector)           the sum of the lanes, which is under 0x8000
 *   needing_patches(row)    a bit for each of a row's offsets that has any of PATCH_BITS
 *   lowest_bit(bits)        its number, or anything if there is none
 *   stream_line(to, from)
 */
#define PARTS (ROW_BYTES / (int)sizeof(Vector))
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_PART _Pragma("GCC unroll 4") for (int part = 0; part < PARTS; part++)
#define INLINE TARGET static inline __attribute__((always_inline))

typedef uint16_t Word __attribute__((aligned(1), may_alias));

enum {
    TRIPLES = 5,
    BELOW_PEAKS = 7 << 7, /* the base is 7 exponents below the mean of the columns' peaks, so the window ends 1 above */
    MOST_PATCHES = (TILE_BYTES - PATCHES_AT) / 2 - 1,
    MOST_FIRST_PATCHES = GROUP_VALUES / 2, /* with more in its first group, a tile is not worth finishing */
};

/* A burst of prefetches would stall the arithmetic, so each row fetches its own counterpart in the next tile. */
INLINE void prefetch_raw(const Next *next, int group, int row) {
    const uintptr_t *pieces = next->raw + group * (ROWS * ROW_BYTES / PIECE_BYTES);
    __builtin_prefetch((void *)(pieces[row * ROW_BYTES / PIECE_BYTES] + row * ROW_BYTES % PIECE_BYTES));
}

INLINE void prefetch_packed(const Next *next, int line) {
    __builtin_prefetch((void *)(next->packed + line * LINE_BYTES));
}

INLINE uint16_t choose_base(const Vector *rows) {
    Vector sum = {0};
    EACH_PART {
        Vector even = {0}, odd = {0};
        UNROLLED for (int row = 0; row < ROWS; row += 2) {
            even = larger(even, rows[row * PARTS + part] & 0x7FFF);
            odd = larger(odd, rows[(row + 1) * PARTS + part] & 0x7FFF);
        }
        sum += larger(even, odd) >> 5;
    }
    return total(sum) - BELOW_PEAKS;
}

INLINE uint32_t take_row(const Vector *row, uint16_t base, Vector *offsets) {
    EACH_PART offsets[part] = row[part] - base;
    return needing_patches(offsets);
}

INLINE Vector with_guest(Vector host, Vector guest) { return (host & KEPT_BITS) | (guest & PATCH_BITS); }

/* `marks` gets a bit for each value that needs a patch. */
INLINE void pack_group(const Vector *from, uint16_t base, Vector *to, uint32_t *marks, const Next *next, int group) {
    Vector first[PARTS], second[PARTS], third[PARTS], signs[PARTS] = {0};
    UNROLLED for (int triple = 0; triple < TRIPLES; triple++, from += 3 * PARTS, to += 2 * PARTS) {
        UNROLLED for (int i = 0; i < 3; i++) prefetch_raw(next, group, 3 * triple + i);
        *marks++ = take_row(from, base, first);
        *marks++ = take_row(from + PARTS, base, second);
        *marks++ = take_row(from + 2 * PARTS, base, third);
        EACH_PART to[part] = with_guest(first[part], third[part] << 10);
        EACH_PART to[PARTS + part] = with_guest(second[part], third[part] << 5);
        EACH_PART signs[part] = (signs[part] | (third[part] & 0x8000)) >> 1;
    }
    prefetch_raw(next, group, ROWS - 1);
    *marks = take_row(from, base, first);
    EACH_PART to[part] = with_guest(first[part], signs[part]);
}

INLINE void unpack_group(const Vector *from, uint16_t base, Vector *to, const Next *next, int group) {
    int line = group * (PACKED_ROWS + 1);
    Vector last[PARTS];
    EACH_PART last[part] = from[2 * TRIPLES * PARTS + part];
    UNROLLED for (int triple = 0; triple < TRIPLES; triple++, from += 2 * PARTS, to += 3 * PARTS) {
        UNROLLED for (int i = 0; i < 2; i++) prefetch_packed(next, line++);
        UNROLLED for (int i = 0; i < 3; i++) prefetch_raw(next, group, 3 * triple + i);
        Vector first[PARTS], second[PARTS];
        EACH_PART first[part] = from[part], second[part] = from[PARTS + part];
        EACH_PART to[part] = (first[part] & KEPT_BITS) + base;
        EACH_PART to[PARTS + part] = (second[part] & KEPT_BITS) + base;
        EACH_PART {
            Vector low = (first[part] & PATCH_BITS) >> 10 | (second[part] & PATCH_BITS) >> 5;
            to[2 * PARTS + part] = (low | (last[part] << (TRIPLES - triple) & 0x8000)) + base;
        }
    }
    UNROLLED for (int i = 0; i < 2; i++) prefetch_packed(next, line++);
    prefetch_raw(next, group, ROWS - 1);
    EACH_PART to[part] = (last[part] & KEPT_BITS) + base;
}

typedef union {
    uint32_t of_row[GROUPS * ROWS];
    uint64_t of_pair[GROUPS * ROWS / 2];
} Marks;

/* A branch for each mark would be mispredicted, so this writes places four at a time, and up to 4 too many. Memory is
 * idle meanwhile, so it also prefetches the room for the next tile. */
INLINE void list_places(const Marks *marks, uint16_t *places, const Next *next) {
    for (int pair = 0; pair < GROUPS * ROWS / 2; pair++) {
        prefetch_packed(next, pair * 3 / 2), prefetch_packed(next, pair * 3 / 2 + 1);
        uint64_t left = marks->of_pair[pair];
        volatile uint16_t *place = places; /* or GCC builds a vector of the four, which is slower */
        places += __builtin_popcountll(left);
        do {
            UNROLLED for (int i = 0; i < 4; i++, left &= left - 1) *place++ = 64 * pair + lowest_bit(left);
        } while (left);
    }
}

TARGET static size_t pack_tile(const char *from, char *to, const Next *next) {
    Marks marks;
    uint16_t bases[GROUPS], places[MOST_PATCHES + 4];
    size_t count = 0;
    for (int group = 0; group < GROUPS; group++) {
        const Vector *rows = (const Vector *)from + group * ROWS * PARTS;
        bases[group] = choose_base(rows);
        Vector *packed_rows = (Vector *)to + group * PACKED_ROWS * PARTS;
        pack_group(rows, bases[group], packed_rows, marks.of_row + group * ROWS, next, group);
        UNROLLED for (int i = 0; i < ROWS / 2; i++) count += __builtin_popcountll(marks.of_pair[group * ROWS / 2 + i]);
        if (count > (group ? MOST_PATCHES : MOST_FIRST_PATCHES)) return TILE_BYTES;
    }
    memcpy(to + BASES_AT, bases, sizeof bases);
    list_places(&marks, places, next);
    for (size_t i = 0; i < count; i++) {
        unsigned place = places[i], offset = ((const Word *)from)[place] - bases[place / GROUP_VALUES];
        ((Word *)(to + PATCHES_AT))[i] = (offset & PATCH_BITS) << 1 | place;
    }
    return PATCHES_AT + 2 * count;
}

/* A place has 11 bits, so no patch can lie outside the tile. */
TARGET static void unpack_tile(const char *from, size_t length, char *to, const Next *next) {
    const Word *words = (const Word *)from;
    for (int group = 0; group < GROUPS; group++) {
        const Vector *rows = (const Vector *)from + group * PACKED_ROWS * PARTS;
        unpack_group(rows, words[BASES_AT / 2 + group], (Vector *)to + group * ROWS * PARTS, next, group);
    }
    for (size_t i = PATCHES_AT / 2; i < length / 2; i++) {
        unsigned patch = words[i];
        ((Word *)to)[patch & 0x7FF] += patch >> 1 & PATCH_BITS;
    }
}

TARGET static void stream(char *to, const char *from, size_t length) {
    for (size_t at = 0; at < length; at += LINE_BYTES) stream_line(to + at, from + at);
}
