/* kvtier/tiers/checksums.py. The hashing is the xxhash package's own, called by address. */
#include "native.h"

Xxh3 xxh3;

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
