/* kvtier/tiers/ssd/checksums.py. The hashing is the xxhash package's own, called by address. */
#include "native.h"

static struct {
    uint64_t (*whole)(const void *bytes, size_t length, uint64_t seed);
    void *(*create)(void);
    int (*reset)(void *state, uint64_t seed);
    int (*update)(void *state, const void *bytes, size_t length);
    uint64_t (*digest)(const void *state);
    int (*destroy)(void *state);
} xxh3;

TWIN(use_xxh3) {
    uintptr_t at[6];
    ARGUMENTS("kkkkkk", &at[0], &at[1], &at[2], &at[3], &at[4], &at[5]);
    _Static_assert(sizeof at == sizeof xxh3, "an address for each function");
    memcpy(&xxh3, at, sizeof at);
    Py_RETURN_NONE;
}

TWIN(payload_checksums) {
    PyObject *given_seeds, *blocks;
    uint64_t total_bytes;
    ARGUMENTS("OO", &given_seeds, &blocks);
    NUMBERS(sums);
    NUMBERS(runs);
    NUMBERS(ends);
    if (!read_numbers(&sums, given_seeds, UINT64_MAX) || !read_runs(&runs, blocks, &ends, &total_bytes)) return NULL;
    if (!xxh3.whole || sums.count != ends.count) return refuse("XXH3 is missing, or a block's seed is");
    void *state = xxh3.create();
    if (!state) return PyErr_NoMemory();
    PyThreadState *thread = total_bytes > KEEPS_GIL_BYTES ? PyEval_SaveThread() : NULL;
    for (size_t block = 0, i = 0; block < ends.count; i = ends.at[block++]) {
        if (ends.at[block] == i + 2) {
            sums.at[block] = xxh3.whole((void *)runs.at[i], runs.at[i + 1], sums.at[block]);
            continue;
        }
        xxh3.reset(state, sums.at[block]);
        for (; i < ends.at[block]; i += 2) xxh3.update(state, (void *)runs.at[i], runs.at[i + 1]);
        sums.at[block] = xxh3.digest(state);
    }
    if (thread) PyEval_RestoreThread(thread);
    xxh3.destroy(state);
    return as_list(sums.at, sums.count);
}

TWIN(intact_rows) {
    const char *rows;
    Py_ssize_t length, row_bytes;
    unsigned long long seed;
    uint64_t expected;
    ARGUMENTS("y#nK", &rows, &length, &row_bytes, &seed);
    if (!xxh3.whole || row_bytes < (Py_ssize_t)sizeof expected) return refuse("XXH3 is missing, or a row is too short");
    size_t body_bytes = row_bytes - sizeof expected;
    NUMBERS(intact);
    if (!make_room(&intact, length / row_bytes)) return NULL;
    for (Py_ssize_t row = 0; row < length / row_bytes; row++) {
        const char *body = rows + row * row_bytes;
        memcpy(&expected, body + body_bytes, sizeof expected);
        if (xxh3.whole(body, body_bytes, seed) == expected) intact.at[intact.count++] = row;
    }
    return as_list(intact.at, intact.count);
}
