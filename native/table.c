/* kvtier/index/table.py */
#include "native.h"

typedef struct {
    uint64_t *low, *high;
    uint32_t *next, *buckets;
    size_t bucket_count;
} Table;

#define AHEAD 16

#define TABLE(name, self)                                                                   \
    size_t limit = SIZE_MAX, bucket_count = SIZE_MAX;                                       \
    COLUMN(uint64_t, low, self, "_low");                                                    \
    COLUMN(uint64_t, high, self, "_high");                                                  \
    COLUMN(uint32_t, next, self, "_next");                                                  \
    BORROW(buckets, self, "_buckets", sizeof(uint32_t), &bucket_count);                     \
    Table name = {low, high, next, buckets.buf, bucket_count}

static uint64_t top_bit(uint64_t number) { return 1ull << (63 - __builtin_clzll(number)); }

static uint32_t *bucket_of(const Table *table, uint64_t low) {
    uint64_t top = top_bit(table->bucket_count), bucket = low & (2 * top - 1);
    return &table->buckets[bucket < table->bucket_count ? bucket : bucket - top];
}

static bool read_key(PyObject *keys, size_t position, uint64_t halves[2]) {
    char *bytes;
    Py_ssize_t length;
    OBJECT(key) = PySequence_GetItem(keys, position);
    if (!key || PyBytes_AsStringAndSize(key, &bytes, &length) < 0) return false;
    if (length != 2 * sizeof *halves) return refuse("a key has 16 bytes");
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys and records are read in place");
    memcpy(halves, bytes, length);
    return true;
}

static uint32_t find(const Table *table, const uint64_t halves[2]) {
    uint32_t slot = *bucket_of(table, halves[0]);
    while (slot && (table->low[slot] != halves[0] || table->high[slot] != halves[1])) slot = table->next[slot];
    return slot;
}

/* Read all the keys first, and ask for their buckets, so that a large table's cache misses overlap. */
static bool read_keys(const Table *table, PyObject *keys, Numbers *halves) {
    Py_ssize_t count = PySequence_Size(keys);
    if (count < 0 || !make_room(halves, 2 * count)) return false;
    for (Py_ssize_t i = 0; i < count; i++, halves->count += 2) {
        if (!read_key(keys, i, &halves->at[2 * i])) return false;
        __builtin_prefetch(bucket_of(table, halves->at[2 * i]));
    }
    return true;
}

FUNCTION(KeyTable_find_all) {
    PyObject *self, *keys;
    ARGUMENTS("OO", &self, &keys);
    TABLE(table, self);
    NUMBERS(found);
    if (!read_keys(&table, keys, &found)) return NULL;
    for (size_t i = 0; i < found.count / 2; i++) found.at[i] = find(&table, &found.at[2 * i]);
    return as_list(found.at, found.count / 2);
}

FUNCTION(KeyTable_alike) {
    PyObject *self, *keys, *column;
    Py_ssize_t position;
    ARGUMENTS("OOnO", &self, &keys, &position, &column);
    TABLE(table, self);
    size_t slot_count = limit;
    COLUMN(uint8_t, states, column, NULL);
    if (limit < slot_count) return refuse("the column is shorter than the table");
    Py_ssize_t count = PySequence_Size(keys);
    NUMBERS(slots);
    while (position < count) {
        /* A few keys at a time, so that their cache misses overlap and a short run still ends early. */
        uint64_t halves[AHEAD][2];
        size_t ahead = 0;
        for (; ahead < AHEAD && position < count; ahead++, position++) {
            if (!read_key(keys, position, halves[ahead])) return NULL;
            __builtin_prefetch(bucket_of(&table, halves[ahead][0]));
        }
        if (!make_room(&slots, ahead)) return NULL;
        for (size_t i = 0; i < ahead; i++) __builtin_prefetch(&low[*bucket_of(&table, halves[i][0])]);
        for (size_t i = 0; i < ahead; i++) {
            uint32_t slot = find(&table, halves[i]);
            if (slots.count && states[slot] != states[slots.at[0]]) return as_list(slots.at, slots.count);
            slots.at[slots.count++] = slot;
        }
    }
    return count < 0 ? NULL : as_list(slots.at, slots.count);
}

FUNCTION(KeyTable__folded) {
    PyObject *self, *given;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OO", &self, &given);
    COLUMN(uint64_t, low, self, "_low");
    COLUMN(uint64_t, high, self, "_high");
    SLOTS(slots, given);
    for (size_t i = 0; i < slots.count; i++) slots.at[i] = low[slots.at[i]] ^ high[slots.at[i]];
    return as_list(slots.at, slots.count);
}

FUNCTION(KeyTable__intern) {
    PyObject *self, *keys;
    ARGUMENTS("OO", &self, &keys);
    TABLE(table, self);
    NUMBERS(found);
    if (!read_keys(&table, keys, &found)) return NULL;
    size_t added = 0;
    for (size_t i = 0; i < found.count / 2; i++) {
        const uint64_t *halves = &found.at[2 * i];
        uint32_t slot = find(&table, halves);
        if (!slot) {
            uint32_t *bucket = bucket_of(&table, halves[0]);
            if (!(slot = next[0])) return refuse("there is no spare slot");
            next[0] = next[slot];
            low[slot] = halves[0], high[slot] = halves[1], next[slot] = *bucket;
            *bucket = slot;
            added++;
        }
        found.at[i] = slot;
    }
    return Py_BuildValue("Nn", as_list(found.at, found.count / 2), (Py_ssize_t)added);
}

FUNCTION(KeyTable__remove) {
    PyObject *self, *given;
    ARGUMENTS("OO", &self, &given);
    TABLE(table, self);
    SLOTS(slots, given);
    for (size_t i = 0; i < slots.count; i++) __builtin_prefetch(bucket_of(&table, low[slots.at[i]]));
    for (size_t i = 0; i < slots.count; i++) {
        uint32_t slot = slots.at[i], *link = bucket_of(&table, low[slot]);
        while (*link && *link != slot) link = &next[*link];
        if (!*link) return refuse("the slot is not in the table");
        *link = next[slot];
        next[slot] = next[0];
        next[0] = slot;
    }
    Py_RETURN_NONE;
}

FUNCTION(KeyTable__split) {
    PyObject *self;
    Py_ssize_t first;
    ARGUMENTS("On", &self, &first);
    TABLE(table, self);
    if (first < 1) return refuse("bucket 0 is not new");
    for (size_t bucket = first; bucket < table.bucket_count; bucket++) {
        uint64_t top = top_bit(bucket);
        uint32_t slot = table.buckets[bucket - top];
        table.buckets[bucket - top] = 0;
        while (slot) {
            uint32_t after = next[slot], *head = &table.buckets[low[slot] & top ? bucket : bucket - top];
            next[slot] = *head;
            *head = slot;
            slot = after;
        }
    }
    Py_RETURN_NONE;
}
