/* Names the packing kernels, and lets tests and benchmarks run any one of them. */
#include "native.h"
#include "packing_kernel.h"

FUNCTION(packing_kernels) {
    ARGUMENTS("");
    OBJECT(names) = PyList_New(0);
    if (!names) return NULL;
    for (size_t rank = 0; usable_kernel(rank); rank++)
        if (!append(names, PyUnicode_FromString(usable_kernel(rank)->name))) return NULL;
    return Py_NewRef(names);
}

static const Kernel *kernel_named(const char *name) {
    for (size_t rank = 0; usable_kernel(rank); rank++)
        if (!strcmp(usable_kernel(rank)->name, name)) return usable_kernel(rank);
    refuse("this CPU has no such kernel");
    return NULL;
}

/* `pairs` is an array of addresses and lengths. */
static bool read_side(Py_buffer *view, PyObject *pairs, size_t needed_bytes) {
    size_t count = SIZE_MAX, total_bytes = 0;
    if (!borrow(view, pairs, NULL, sizeof(uint64_t), &count)) return false;
    for (size_t i = 1; i < count; i += 2) total_bytes += ((uint64_t *)view->buf)[i];
    return total_bytes >= needed_bytes || refuse("the runs are too short for the block");
}

static bool make_scratch(Numbers *scratch, size_t size_bytes) {
    return make_room(scratch, packing_scratch_bytes(size_bytes) / sizeof *scratch->at + 1);
}

FUNCTION(pack_runs) {
    const char *name;
    PyObject *from_pairs, *to_pairs;
    size_t size_bytes, raw_bytes;
    ARGUMENTS("sOOkk", &name, &from_pairs, &to_pairs, &size_bytes, &raw_bytes);
    VIEW(from);
    VIEW(to);
    NUMBERS(scratch);
    const Kernel *kernel = kernel_named(name);
    if (!kernel || !read_side(&from, from_pairs, size_bytes) || !read_side(&to, to_pairs, size_bytes)) return NULL;
    if (!make_scratch(&scratch, size_bytes)) return NULL;
    Cursor source = {from.buf, 0}, dest = {to.buf, 0};
    return PyLong_FromLong(pack_with(kernel, source, dest, size_bytes, raw_bytes, scratch.at));
}

FUNCTION(unpack_runs) {
    const char *name;
    PyObject *from_pairs, *to_pairs;
    size_t size_bytes;
    unsigned char saving;
    int bypass_caches;
    ARGUMENTS("sOOkbp", &name, &from_pairs, &to_pairs, &size_bytes, &saving, &bypass_caches);
    VIEW(from);
    VIEW(to);
    NUMBERS(scratch);
    const Kernel *kernel = kernel_named(name);
    if (!kernel || !read_side(&from, from_pairs, stored_bytes(size_bytes, saving))) return NULL;
    if (!read_side(&to, to_pairs, size_bytes) || !make_scratch(&scratch, size_bytes)) return NULL;
    Cursor source = {from.buf, 0}, dest = {to.buf, 0};
    return PyBool_FromLong(unpack_with(kernel, source, dest, size_bytes, saving, bypass_caches, scratch.at));
}
