/* kvtier/tiers/ssd/format/records.py. Python packs what the blocks share, and a C version fills in the rest. */
#include "native.h"

#define KEY_BYTES 16
#define PAGE_BYTES 4096

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "records are little-endian");

typedef struct __attribute__((packed)) {
    char key[KEY_BYTES], parent[KEY_BYTES], root[KEY_BYTES], namespace_and_tenant[32];
    uint64_t born_ns;
    uint32_t size_bytes, depth;
    char rest[37];
} Description;

typedef struct __attribute__((packed)) {
    Description description;
    char kind_to_lease[13];
    uint64_t checksum;
    uint32_t block_page, pages, segment_page, copy;
    uint64_t seal;
} Record;

static bool read_exactly(void *field, size_t length, PyObject *bytes) {
    char *start;
    Py_ssize_t found;
    if (!bytes || PyBytes_AsStringAndSize(bytes, &start, &found) < 0) return false;
    if ((size_t)found != length) return refuse("a field has the wrong length");
    memcpy(field, start, length);
    return true;
}

FUNCTION(describe_blocks) {
    PyObject *first, *keys, *given_sizes;
    int linked;
    Description block;
    ARGUMENTS("OO!Op", &first, &PyList_Type, &keys, &given_sizes, &linked);
    NUMBERS(sizes);
    OBJECT(all) = PyList_New(0);
    if (!all || !read_exactly(&block, sizeof block, first) || !read_numbers(&sizes, given_sizes, UINT32_MAX)) return NULL;
    for (size_t i = 0; i < sizes.count; i++) {
        if (!read_exactly(block.key, KEY_BYTES, PyList_GetItem(keys, i))) return NULL;
        if (!linked) memcpy(block.root, block.key, KEY_BYTES);
        block.size_bytes = sizes.at[i];
        if (!append(all, PyBytes_FromStringAndSize((char *)&block, sizeof block))) return NULL;
        if (linked) memcpy(block.parent, block.key, KEY_BYTES), block.depth++;
    }
    return Py_NewRef(all);
}

FUNCTION(encode_extents) {
    PyObject *given, *head, *description;
    uint64_t data_offset, seed, checksum, offset, length, block_page, copy, seal;
    Record record;
    ARGUMENTS("OOkk", &given, &head, &data_offset, &seed);
    OBJECT(entries) = PySequence_Tuple(given);
    OBJECT(all) = entries ? PyList_New(0) : NULL;
    if (!all || !read_exactly(record.kind_to_lease, sizeof record.kind_to_lease, head)) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(entries); i++) {
        PyObject *entry = PyTuple_GetItem(entries, i);
        if (!PyArg_ParseTuple(entry, "Ok(kk)kk", &description, &checksum, &offset, &length, &block_page, &copy) ||
            !read_exactly(&record.description, sizeof record.description, description))
            return NULL;
        if (offset < data_offset) return refuse("an extent lies before its segment");
        record.checksum = checksum, record.block_page = block_page, record.copy = copy;
        record.pages = length / PAGE_BYTES, record.segment_page = (offset - data_offset) / PAGE_BYTES;
        if (!checksum_of(&record, sizeof record - sizeof seal, seed, &seal)) return NULL;
        record.seal = seal;
        if (!append(all, PyBytes_FromStringAndSize((char *)&record, sizeof record))) return NULL;
    }
    return Py_NewRef(all);
}
