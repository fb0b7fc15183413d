/* kvtier/tiers/checksums.py. The hashing is the xxhash package's own, called by address. */
#include "native.h"

static struct {
    uint64_t (*whole)(const void *bytes, size_t length, uint64_t seed);
    void *(*create)(void);
    int (*reset)(void *state, uint64_t seed);
    int (*update)(void *state, const void *bytes, size_t length);
    uint64_t (*digest)(const void *state);
    int (*destroy)(void *state);
} xxh3;

FUNCTION(use_xxh3) {
    uintptr_t at[6];
    ARGUMENTS("kkkkkk", &at[0], &at[1], &at[2], &at[3], &at[4], &at[5]);
    _Static_assert(sizeof at == sizeof xxh3, "an address for each function");
    memcpy(&xxh3, at, sizeof at);
    Py_RETURN_NONE;
}

bool checksum_of(const void *bytes, size_t length, uint64_t seed, uint64_t *checksum) {
    if (!xxh3.whole) return refuse("XXH3 is missing");
    *checksum = xxh3.whole(bytes, length, seed);
    return true;
}

/* `from` has the runs, `to` where each block's runs end, and `results` starts as the seeds. */
static void hash_blocks(Job *job) {
    uint64_t *runs = job->from.at, *ends = job->to.at, *sums = job->results.at;
    for (size_t block = 0, i = 0; block < job->to.count; i = ends[block++]) {
        if (ends[block] == i + 2) {
            sums[block] = xxh3.whole((void *)runs[i], runs[i + 1], sums[block]);
            continue;
        }
        xxh3.reset(job->state, sums[block]);
        for (; i < ends[block]; i += 2) xxh3.update(job->state, (void *)runs[i], runs[i + 1]);
        sums[block] = xxh3.digest(job->state);
    }
}

FUNCTION(payload_checksums) {
    PyObject *seeds, *blocks;
    ARGUMENTS("OO", &seeds, &blocks);
    JOB(job, hash_blocks);
    if (!read_numbers(&job->results, seeds, UINT64_MAX) || !read_runs(&job->from, blocks, &job->to, &job->size_bytes))
        return NULL;
    if (!xxh3.whole || job->results.count != job->to.count) return refuse("XXH3 is missing, or a block's seed is");
    if (!(job->state = xxh3.create())) return PyErr_NoMemory();
    job->free_state = xxh3.destroy;
    return Py_NewRef(job_object);
}

FUNCTION(intact_rows) {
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
