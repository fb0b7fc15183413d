/* A place in a list of runs of memory. It needs nothing from Python. */
#pragma once
#include <stdint.h>

typedef struct {
    const uint64_t *run; /* (address, length) pairs */
    uint64_t done;       /* bytes of the first pair that lie behind the place */
} Cursor;

/* How many of the next `most` bytes are in one run. At least one byte must be left. */
static inline uint64_t ahead(Cursor *cursor, uint64_t most) {
    while (cursor->done == cursor->run[1]) cursor->run += 2, cursor->done = 0;
    uint64_t left = cursor->run[1] - cursor->done;
    return left < most ? left : most;
}

/* Pass over bytes that `ahead` has counted, and return their address. */
static inline uint64_t advance(Cursor *cursor, uint64_t length) {
    cursor->done += length;
    return cursor->run[0] + cursor->done - length;
}

/* The place that is `length` bytes later, in whatever run. */
static inline Cursor moved_on(Cursor cursor, uint64_t length) {
    while (length) {
        uint64_t step = ahead(&cursor, length);
        cursor.done += step, length -= step;
    }
    return cursor;
}

static inline Cursor moved_back(Cursor cursor, uint64_t length) {
    while (length > cursor.done) length -= cursor.done, cursor.run -= 2, cursor.done = cursor.run[1];
    cursor.done -= length;
    return cursor;
}
