/* Lossless packing of bfloat16 blocks. docs/format.md has the format, and kvtier/tiers/packing.py the reference.
 *
 * Nothing here needs Python. `from` and `to` are runs of any length and alignment. They either share no byte, or are
 * the same memory in the same order, with the packed bytes at its start.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "cursor.h"

/* As in kvtier/stored_sizes.py. */
size_t stored_bytes(size_t size_bytes, unsigned saving);
unsigned saving_for(size_t size_bytes, size_t packed_bytes);

/* The scratch memory that a block needs, at any alignment. It is enough for smaller blocks too. */
size_t packing_scratch_bytes(size_t size_bytes);

/* Writes `stored_bytes`, and returns the saving. With 0, `to` has the raw bytes. The first `raw_bytes`, which are whole
 * pages, stay as they are. */
unsigned pack_block(Cursor from, Cursor to, size_t size_bytes, size_t raw_bytes, void *scratch);

/* Reads at most `stored_bytes` and writes `size_bytes`, whatever the input. If that is malformed, it writes nothing and
 * returns false. A saving of 0 makes it a copy. */
bool unpack_block(Cursor from, Cursor to, size_t size_bytes, unsigned saving, bool bypass_caches, void *scratch);

/* The code for one set of CPU instructions. All kernels give the same bytes, and the functions above use the first. */
typedef struct Kernel Kernel;

/* The kernels that this CPU can run, fastest first, and then NULL. */
const Kernel *usable_kernel(size_t rank);
unsigned pack_with(const Kernel *kernel, Cursor from, Cursor to, size_t size_bytes, size_t raw_bytes, void *scratch);
bool unpack_with(const Kernel *kernel, Cursor from, Cursor to, size_t size_bytes, unsigned saving, bool bypass_caches,
                 void *scratch);
