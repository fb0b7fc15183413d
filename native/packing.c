/* Packs and unpacks a block, a tile at a time. A kernel does the arithmetic, and this file finds it the bytes. */
#include "packing_kernel.h"

enum { PAGE_BYTES = 4096, SAVING_PARTS = 128, MAX_SAVING = 63 };

static size_t pages_for(size_t size_bytes) { return (size_bytes + PAGE_BYTES - 1) / PAGE_BYTES; }

size_t stored_bytes(size_t size_bytes, unsigned saving) {
    size_t pages = pages_for(size_bytes);
    return saving ? (pages - pages * saving / SAVING_PARTS) * PAGE_BYTES : size_bytes;
}

unsigned saving_for(size_t size_bytes, size_t packed_bytes) {
    size_t pages = pages_for(size_bytes), needed = pages_for(packed_bytes);
    if (needed >= pages) return 0;
    size_t most = ((pages - needed + 1) * SAVING_PARTS - 1) / pages;
    size_t saved = pages * (most < MAX_SAVING ? most : MAX_SAVING) / SAVING_PARTS;
    return (saved * SAVING_PARTS + pages - 1) / pages;
}

const Kernel *usable_kernel(size_t rank) {
    static const Kernel *const kernels[] = {
#if defined(__x86_64__)
        &avx512_kernel, &avx2_kernel,
#elif defined(__aarch64__)
        &neon_kernel,
#endif
        &plain_kernel};
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++)
        if (kernels[i]->usable() && !rank--) return kernels[i];
    return NULL;
}

typedef struct {
    char in[TILE_BYTES], out[TILE_BYTES]; /* for a tile that a kernel cannot read or write where it lies */
    uint16_t lengths[];                   /* the directory */
} Scratch;

size_t packing_scratch_bytes(size_t size_bytes) { return LINE_BYTES + sizeof(Scratch) + size_bytes / TILE_BYTES * 2; }

static uintptr_t address_of(Cursor at) { return ahead(&at, 1), advance(&at, 0); }

/* One block on its way. */
typedef struct {
    const Kernel *kernel;
    Scratch *scratch;
    size_t tiles, tail_bytes;
    bool in_place, bypass_caches;
} Work;

static Work begin(const Kernel *kernel, Cursor from, Cursor to, size_t size_bytes, bool bypass_caches, void *scratch) {
    bool in_place = address_of(from) == address_of(to);
    Scratch *aligned = (Scratch *)((char *)scratch + -(uintptr_t)scratch % LINE_BYTES);
    return (Work){kernel, aligned, size_bytes / TILE_BYTES, size_bytes % TILE_BYTES, in_place, bypass_caches};
}

/* The address of the next bytes if they are in one run, or else NULL. */
static char *contiguous(Cursor at, size_t length) {
    return ahead(&at, length) == length ? (char *)advance(&at, 0) : NULL;
}

static void gather(Cursor *from, void *to, size_t length) {
    for (size_t done = 0, step; done < length; done += step) {
        step = ahead(from, length - done);
        memcpy((char *)to + done, (char *)advance(from, step), step);
    }
}

static void scatter(const Work *work, Cursor *to, const void *bytes, size_t length) {
    const char *from = bytes;
    for (size_t step; length; from += step, length -= step) {
        step = ahead(to, length);
        char *at = (char *)advance(to, step);
        size_t head = -(uintptr_t)at % LINE_BYTES, done = 0;
        if (work->bypass_caches && step >= head + LINE_BYTES) {
            done = step - (step - head) % LINE_BYTES;
            if (head) memcpy(at, from, head);
            work->kernel->stream(at + head, from + head, done - head);
        }
        if (done < step) memcpy(at + done, from + done, step - done);
    }
}

static void write_zeros(Cursor *to, size_t length) {
    for (size_t step; length; length -= step) {
        step = ahead(to, length);
        memset((char *)advance(to, step), 0, step);
    }
}

/* Return the next bytes where they lie, or else a copy of them. */
static const char *take(const Work *work, Cursor *from, size_t length, bool must_copy) {
    if (!must_copy && ahead(from, length) == length) return (char *)advance(from, length);
    gather(from, work->scratch->in, length);
    return work->scratch->in;
}

/* In place, a tile's two forms begin as far apart as the earlier tiles have saved. */
static bool may_overlap(const Work *work, size_t saved_bytes) { return work->in_place && saved_bytes < TILE_BYTES; }

static void move_raw(const Work *work, Cursor *from, Cursor *to, size_t length, size_t saved_bytes) {
    if (work->in_place && !saved_bytes) *from = moved_on(*from, length), *to = moved_on(*to, length);
    else if (length) scatter(work, to, take(work, from, length, may_overlap(work, saved_bytes)), length);
}

/* Note where a raw tile lies. With no tile to prefetch, note memory that is in the cache already. */
static void expect_raw(const Work *work, Next *next, const Cursor *tile) {
    uintptr_t start = (uintptr_t)(tile ? contiguous(*tile, TILE_BYTES) : work->scratch->out);
    if (start) {
        for (int i = 0; i < TILE_BYTES / PIECE_BYTES; i++) next->raw[i] = start + i * PIECE_BYTES;
        return;
    }
    Cursor at = *tile;
    for (int i = 0; i < TILE_BYTES / PIECE_BYTES; i++, at = moved_on(at, PIECE_BYTES)) next->raw[i] = address_of(at);
}

static size_t pack_tile(const Work *work, Cursor *from, Cursor *to, size_t saved_bytes, bool is_last) {
    Cursor rest = *from;
    const char *raw = take(work, &rest, TILE_BYTES, false);
    char *direct = may_overlap(work, saved_bytes) ? NULL : contiguous(*to, TILE_BYTES);
    Next next;
    next.packed = address_of(moved_on(*to, PATCHES_AT));
    expect_raw(work, &next, is_last ? NULL : &rest);
    size_t length = work->kernel->pack(raw, direct ? direct : work->scratch->out, &next);
    if (length == TILE_BYTES) {
        move_raw(work, from, to, length, saved_bytes);
        return length;
    }
    if (direct) *to = moved_on(*to, length);
    else scatter(work, to, work->scratch->out, length);
    *from = rest;
    return length;
}

/* `next_from` and `next_to` are those of the tile that will be unpacked after this one, or NULL. */
static void unpack_tile(const Work *work, Cursor from, Cursor to, size_t length, size_t saved_bytes,
                        const Cursor *next_from, const Cursor *next_to) {
    if (length == TILE_BYTES) {
        move_raw(work, &from, &to, length, saved_bytes);
        return;
    }
    const char *packed = take(work, &from, length, may_overlap(work, saved_bytes));
    char *direct = work->bypass_caches ? NULL : contiguous(to, TILE_BYTES);
    Next next;
    next.packed = next_from ? address_of(*next_from) : (uintptr_t)packed;
    expect_raw(work, &next, work->bypass_caches ? NULL : next_to);
    work->kernel->unpack(packed, length, direct ? direct : work->scratch->out, &next);
    if (!direct) scatter(work, &to, work->scratch->out, TILE_BYTES);
}

static void unpack_forward(const Work *work, Cursor from, Cursor to) {
    for (size_t tile = 0; tile < work->tiles; tile++) {
        size_t length = work->scratch->lengths[tile];
        Cursor next_from = moved_on(from, length), next_to = moved_on(to, TILE_BYTES);
        bool more = tile + 1 < work->tiles;
        unpack_tile(work, from, to, length, 0, more ? &next_from : NULL, more ? &next_to : NULL);
        from = next_from, to = next_to;
    }
    move_raw(work, &from, &to, work->tail_bytes, 0);
}

/* No tile is longer than its raw form, so from the last to the first, none is overwritten before it is read. */
static void unpack_in_place(const Work *work, Cursor start, size_t saved_bytes) {
    if (!saved_bytes) return;
    const uint16_t *lengths = work->scratch->lengths;
    size_t tile = work->tiles - 1;
    Cursor tail_from = moved_on(start, work->tiles * TILE_BYTES - saved_bytes);
    Cursor tail_to = moved_on(tail_from, saved_bytes);
    Cursor next_from = moved_back(tail_from, lengths[tile]), next_to = moved_back(tail_to, TILE_BYTES);
    move_raw(work, &tail_from, &tail_to, work->tail_bytes, saved_bytes);
    for (; saved_bytes; tile--) {
        Cursor from = next_from, to = next_to;
        if (tile) next_from = moved_back(from, lengths[tile - 1]), next_to = moved_back(to, TILE_BYTES);
        saved_bytes -= TILE_BYTES - lengths[tile];
        unpack_tile(work, from, to, lengths[tile], saved_bytes, &next_from, &next_to);
    }
}

unsigned pack_with(const Kernel *kernel, Cursor from, Cursor to, size_t size_bytes, size_t raw_bytes, void *scratch) {
    if (!size_bytes) return 0;
    Work work = begin(kernel, from, to, size_bytes, false, scratch);
    Cursor start = to;
    size_t saved_bytes = 0, directory_bytes = 2 * work.tiles;
    for (size_t tile = 0; tile < work.tiles; tile++) {
        size_t length = TILE_BYTES;
        if (tile * TILE_BYTES < raw_bytes) move_raw(&work, &from, &to, length, saved_bytes);
        else length = pack_tile(&work, &from, &to, saved_bytes, tile + 1 == work.tiles);
        work.scratch->lengths[tile] = length;
        saved_bytes += TILE_BYTES - length;
    }
    move_raw(&work, &from, &to, work.tail_bytes, saved_bytes);

    size_t packed_bytes = size_bytes - saved_bytes + directory_bytes;
    unsigned saving = saving_for(size_bytes, packed_bytes);
    if (saving) {
        write_zeros(&to, stored_bytes(size_bytes, saving) - packed_bytes);
        scatter(&work, &to, work.scratch->lengths, directory_bytes);
    } else if (saved_bytes) {
        work.in_place = true;
        unpack_in_place(&work, start, saved_bytes);
    }
    return saving;
}

/* Copy the directory before checking it, since another process may be able to change the input. */
static bool read_directory(const Work *work, Cursor from, size_t size_bytes, unsigned saving, size_t *saved_bytes) {
    size_t room = stored_bytes(size_bytes, saving), directory_bytes = 2 * work->tiles;
    from = moved_on(from, room - directory_bytes);
    gather(&from, work->scratch->lengths, directory_bytes);
    for (size_t tile = 0; tile < work->tiles; tile++) {
        size_t length = work->scratch->lengths[tile];
        if (length < PATCHES_AT || length > TILE_BYTES || length % 2) return false;
        *saved_bytes += TILE_BYTES - length;
    }
    return size_bytes - *saved_bytes + directory_bytes <= room;
}

bool unpack_with(const Kernel *kernel, Cursor from, Cursor to, size_t size_bytes, unsigned saving, bool bypass_caches,
                 void *scratch) {
    if (saving > MAX_SAVING || (saving && stored_bytes(size_bytes, saving) >= size_bytes)) return false;
    if (!size_bytes) return true;
    Work work = begin(kernel, from, to, size_bytes, bypass_caches, scratch);
    size_t saved_bytes = 0;
    if (saving && !read_directory(&work, from, size_bytes, saving, &saved_bytes)) return false;
    for (size_t tile = 0; !saving && tile < work.tiles; tile++) work.scratch->lengths[tile] = TILE_BYTES;
    if (work.in_place) unpack_in_place(&work, to, saved_bytes);
    else unpack_forward(&work, from, to);
    if (bypass_caches) kernel->fence();
    return true;
}

unsigned pack_block(Cursor from, Cursor to, size_t size_bytes, size_t raw_bytes, void *scratch) {
    return pack_with(usable_kernel(0), from, to, size_bytes, raw_bytes, scratch);
}

bool unpack_block(Cursor from, Cursor to, size_t size_bytes, unsigned saving, bool bypass_caches, void *scratch) {
    return unpack_with(usable_kernel(0), from, to, size_bytes, saving, bypass_caches, scratch);
}
