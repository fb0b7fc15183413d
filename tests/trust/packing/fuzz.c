/* Runs every usable kernel on random blocks in random runs, and on damaged ones. Usage: fuzz SEED CASES
 *
 * It prints the kernels' names, how often each outcome occurred, and a digest of the output, which no CPU may change.
 */
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include "packing_kernel.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

enum { MOST_BYTES = 1100 * 1024, GUARD_BYTES = 64, GUARD = 0xA5, UNWRITTEN = 0xEE };

static uint64_t state, digest;
static unsigned long case_number, packed_count, raw_count, refused_count, accepted_count;
static const Kernel *kernel;

static void fail(const char *condition) {
    fprintf(stderr, "case %lu, kernel %s: expected %s\n", case_number, kernel->name, condition);
    _Exit(1);
}

static uint64_t next_random(uint64_t *from) {
    *from = *from * 6364136223846793005 + 1442695040888963407;
    return (*from ^ *from >> 32) * 0x9E3779B97F4A7C15 >> 16;
}

/* The contents have a sequence of their own, so that they do not depend on how many kernels there are. */
static size_t below(size_t limit) { return next_random(&state) % limit; }

static size_t layout_below(size_t limit) {
    static uint64_t layout_state;
    return next_random(&layout_state) % limit;
}

static void add_to_digest(const uint8_t *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) digest = digest * 1000003 + bytes[i];
}

/* Memory whose runs lie between guards. AddressSanitizer sees a stray read, and the guards show a stray write. */
typedef struct {
    uint8_t *memory;
    uint64_t *runs;
    size_t memory_bytes, count, skipped_bytes;
} Side;

static Side new_side(const void *contents, size_t size_bytes) {
    static const size_t run_sizes[] = {40, 256, 700, 4096, 9000, 2 * MOST_BYTES};
    static uint64_t lengths[MOST_BYTES];
    size_t most = run_sizes[size_bytes > 50000 ? 1 + layout_below(5) : layout_below(6)];
    bool regular = layout_below(2);
    Side side = {.skipped_bytes = regular ? 0 : layout_below(3)};
    for (size_t left = size_bytes; left || !side.count; left -= lengths[side.count++]) {
        size_t length = regular ? most : layout_below(8) ? layout_below(most) : 0;
        lengths[side.count] = length < left ? length : left;
    }
    side.memory_bytes = (size_bytes + (side.count + 2) * 3 * GUARD_BYTES) / LINE_BYTES * LINE_BYTES;
    side.memory = memset(aligned_alloc(LINE_BYTES, side.memory_bytes), GUARD, side.memory_bytes);
    side.runs = malloc(side.count * 2 * sizeof *side.runs);
    ASAN_POISON_MEMORY_REGION(side.memory, side.memory_bytes);
    uint8_t *at = side.memory + side.memory_bytes;
    for (size_t i = 0, done = 0; i < side.count; done += lengths[i++]) {
        at -= lengths[i] + GUARD_BYTES;
        at -= regular ? (uintptr_t)at % LINE_BYTES : layout_below(LINE_BYTES);
        ASAN_UNPOISON_MEMORY_REGION(at, lengths[i]);
        if (contents) memcpy(at, (const uint8_t *)contents + done, lengths[i]);
        else memset(at, UNWRITTEN, lengths[i]);
        side.runs[2 * i] = (uintptr_t)at, side.runs[2 * i + 1] = lengths[i];
    }
    side.runs[0] -= side.skipped_bytes, side.runs[1] += side.skipped_bytes;
    return side;
}

static Cursor start(Side side) { return (Cursor){side.runs, side.skipped_bytes}; }

static bool all_are(const uint8_t *bytes, size_t length, uint8_t value) {
    return !length || (bytes[0] == value && !memcmp(bytes, bytes + 1, length - 1));
}

/* Check the guards, free the memory, and return its contents, which last until the next call. */
static const uint8_t *finish(Side side) {
    static uint8_t contents[MOST_BYTES];
    ASAN_UNPOISON_MEMORY_REGION(side.memory, side.memory_bytes);
    side.runs[0] += side.skipped_bytes, side.runs[1] -= side.skipped_bytes;
    for (size_t i = 0, done = 0; i < side.count; done += side.runs[2 * i + 1], i++) {
        memcpy(contents + done, (void *)side.runs[2 * i], side.runs[2 * i + 1]);
        memset((void *)side.runs[2 * i], GUARD, side.runs[2 * i + 1]);
    }
    bool guards_are_intact = all_are(side.memory, side.memory_bytes, GUARD);
    CHECK(guards_are_intact);
    free(side.memory), free(side.runs);
    return contents;
}

/* Stretches of zeros, of noise, and of values in a narrow range, among which more and more are outliers. */
static void invent(uint16_t *values, size_t count) {
    static uint16_t outlier; /* it takes every bit pattern in turn */
    size_t noise_in_8 = below(3) ? below(2) : below(9);
    for (size_t at = 0; at < count;) {
        size_t end = at + 1 + below(6000), kind = below(8), lowest = below(0x8000), outliers_in_256 = below(100);
        outliers_in_256 >>= below(6);
        bool is_noise = below(8) < noise_in_8;
        for (; at < end && at < count; at++) {
            uint64_t bits = next_random(&state);
            if (is_noise) values[at] = bits;
            else if (!kind) values[at] = 0;
            else values[at] = (bits >> 16 & 255) < outliers_in_256 ? outlier += 40503 : lowest + (bits & 0x81FF);
        }
    }
}

static char *new_scratch(size_t size_bytes, size_t *offset) {
    *offset = layout_below(LINE_BYTES);
    return (char *)malloc(packing_scratch_bytes(size_bytes) + *offset) + *offset;
}

static unsigned pack_somehow(const uint8_t *plain, size_t size_bytes, size_t raw_bytes, uint8_t *stored) {
    bool in_place = layout_below(2);
    Side from = new_side(plain, size_bytes), to = in_place ? from : new_side(NULL, size_bytes);
    size_t offset;
    char *scratch = new_scratch(size_bytes, &offset);
    unsigned saving = pack_with(kernel, start(from), start(to), size_bytes, raw_bytes, scratch);
    free(scratch - offset);
    size_t length = stored_bytes(size_bytes, saving);
    CHECK(saving ? length < size_bytes : length == size_bytes);
    if (!in_place) CHECK(!memcmp(finish(from), plain, size_bytes));
    const uint8_t *written = finish(to), *rest = written + length;
    size_t rest_bytes = size_bytes - length;
    CHECK(in_place ? !memcmp(rest, plain + length, rest_bytes) : all_are(rest, rest_bytes, UNWRITTEN));
    memcpy(stored, written, length);
    return saving;
}

/* Returns NULL if the input is refused. */
static const uint8_t *unpack_somehow(const uint8_t *stored, size_t size_bytes, unsigned saving) {
    size_t length = saving < 128 ? stored_bytes(size_bytes, saving) : 0, offset;
    bool in_place = layout_below(2), bypass_caches = layout_below(2);
    Side from = new_side(stored, in_place ? size_bytes : length), to = in_place ? from : new_side(NULL, size_bytes);
    char *scratch = new_scratch(size_bytes, &offset);
    bool accepted = unpack_with(kernel, start(from), start(to), size_bytes, saving, bypass_caches, scratch);
    free(scratch - offset);
    if (!in_place) CHECK(!memcmp(finish(from), stored, length));
    const uint8_t *written = finish(to);
    if (!accepted) CHECK(in_place ? !memcmp(written, stored, size_bytes) : all_are(written, size_bytes, UNWRITTEN));
    return accepted ? written : NULL;
}

/* Change the directory, other bytes, or what the caller says of the block. */
static void damage(uint8_t *stored, size_t *size_bytes, unsigned *saving) {
    static const uint16_t edges[] = {0, 1, PATCHES_AT - 2, PATCHES_AT, PATCHES_AT + 1, 4094, 4096, 4098, 0xFFFE};
    size_t length = stored_bytes(*size_bytes, *saving), tiles = *size_bytes / TILE_BYTES, kind = below(7);
    if (kind == 0) *saving = below(2) ? below(64) : below(300);
    else if (kind == 1) *size_bytes = below(*size_bytes + 2 * TILE_BYTES);
    else if (kind == 2) for (size_t i = 0; i + 2 * tiles < length; i++) stored[i] = below(256);
    else for (size_t left = 1 + below(4); left && *saving; left--) {
        uint16_t value = kind == 3 ? edges[below(9)] : kind == 4 ? below(0x10000) : TILE_BYTES - 2 * below(637);
        memcpy(stored + length - 2 * (1 + below(tiles)), &value, 2);
    }
}

#define EACH_KERNEL for (size_t rank = 0; (kernel = usable_kernel(rank)); rank++)

static void try_a_block(void) {
    static uint16_t values[MOST_BYTES / 2];
    static uint8_t stored[MOST_BYTES], first[MOST_BYTES];
    const uint8_t *plain = (uint8_t *)values;
    size_t size_bytes = below(below(100) ? 80000 : MOST_BYTES - 2 * TILE_BYTES);
    if (below(2)) size_bytes -= size_bytes % TILE_BYTES;
    size_t raw_bytes = below(4) ? 0 : below(size_bytes / TILE_BYTES + 1) * TILE_BYTES;
    invent(values, (size_bytes + 1) / 2);

    unsigned saving = 0;
    EACH_KERNEL {
        unsigned own_saving = pack_somehow(plain, size_bytes, raw_bytes, stored);
        if (!rank) memcpy(first, stored, stored_bytes(size_bytes, saving = own_saving));
        CHECK(own_saving == saving && !memcmp(stored, first, stored_bytes(size_bytes, saving)));
        CHECK(!memcmp(stored, plain, saving ? raw_bytes : size_bytes));
        const uint8_t *back = unpack_somehow(stored, size_bytes, saving);
        CHECK(back && !memcmp(back, plain, size_bytes));
    }
    add_to_digest(stored, stored_bytes(size_bytes, saving));
    ++*(saving ? &packed_count : &raw_count);

    damage(stored, &size_bytes, &saving);
    bool accepted = false;
    EACH_KERNEL {
        const uint8_t *back = unpack_somehow(stored, size_bytes, saving);
        if (!rank && (accepted = back)) memcpy(first, back, size_bytes);
        CHECK(accepted ? back && !memcmp(back, first, size_bytes) : !back);
    }
    if (accepted) add_to_digest(first, size_bytes);
    if (saving) ++*(accepted ? &accepted_count : &refused_count);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    state = strtoull(arguments[1], NULL, 10);
    for (unsigned long cases = strtoul(arguments[2], NULL, 10); case_number < cases; case_number++) try_a_block();
    EACH_KERNEL printf("%s ", kernel->name);
    printf("\n%lu %lu %lu %lu\n%lx\n", packed_count, raw_count, accepted_count, refused_count, (unsigned long)digest);
    return 0;
}
