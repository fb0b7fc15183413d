/* kvtier/tiers/codec/passes.py. A block goes through all its steps while it is in the processor's caches. */
#include "native.h"

#include <time.h>

#include "cipher.h"
#include "moves.h"
#include "packing.h"

#define STEP_BYTES (64 << 10)
#define MAX_SAVING 63
#define POLL_NS 20000
#define MAX_POLLS 1000 /* after those, Python delivers the blocks */

enum { FAILED, IN_ROOM, DELIVERED };
enum { UNKNOWN, CHECKING, WHOLE };

/* The job's `from` is the source and its `to` the room. Each list of places is flat: a block begins where the last ends. */
typedef struct {
    Numbers sizes, seeds, checksums, savings, onward;
    bool has_source, packs, keeps;
    size_t raw_bytes, scratch_bytes;
    void *hash, *scratch;
    Cipher *cipher;
    const uint8_t *names;
    uint8_t *seals, *before, *own;
} Batch;

static int free_batch(void *state) {
    Batch *batch = state;
    Numbers *owned[] = {&batch->sizes, &batch->seeds, &batch->checksums, &batch->savings, &batch->onward};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free_numbers(owned[i]);
    if (batch->hash) xxh3.destroy(batch->hash);
    if (batch->scratch) explicit_bzero(batch->scratch, batch->scratch_bytes); /* no purge could reach it */
    close_cipher(batch->cipher);
    PyMem_Free(batch->scratch);
    PyMem_Free(batch);
    return 0;
}

static uint64_t cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* Reading that clock is a system call, so only one block in so many bytes is timed. */
#define TIMED_BYTES (256 << 10)

typedef struct {
    uint64_t all_bytes, timed_bytes, next_bytes, timed_ns;
} Stopwatch;

static uint64_t start_timing(const Stopwatch *watch) { return watch->all_bytes >= watch->next_bytes ? cpu_ns() : 0; }

static void stop_timing(Stopwatch *watch, uint64_t began_ns, uint64_t size_bytes) {
    if (began_ns) {
        watch->timed_ns += cpu_ns() - began_ns, watch->timed_bytes += size_bytes;
        watch->next_bytes = watch->all_bytes + TIMED_BYTES;
    }
    watch->all_bytes += size_bytes;
}

static uint64_t total_ns(const Stopwatch *watch) {
    return watch->timed_bytes ? (double)watch->timed_ns * watch->all_bytes / watch->timed_bytes : 0;
}

typedef enum { LEAVE, COPY, CIPHER } Change;

/* Go over one block's bytes in steps that stay in the cache. With a `seed`, return the checksum of what `to` gets. */
static uint64_t stream(const Job *job, Cursor from, Cursor to, uint64_t length, Change change, const uint64_t *seed) {
    Batch *batch = job->state;
    uint64_t most = change == LEAVE ? length : STEP_BYTES, checksum = 0;
    bool is_one_step = ahead(&to, ahead(&from, length)) == length && length <= most;
    if (seed && !is_one_step) xxh3.reset(batch->hash, *seed);
    for (uint64_t step; length; length -= step) {
        step = ahead(&to, ahead(&from, length < most ? length : most));
        char *source = (char *)advance(&from, step), *target = (char *)advance(&to, step);
        if (change == CIPHER) apply_cipher(batch->cipher, target, source, step), source = target;
        if (change == COPY) move(job, target, source, step);
        if (seed && is_one_step) checksum = xxh3.whole(source, step, *seed);
        else if (seed) xxh3.update(batch->hash, source, step);
    }
    return seed && !is_one_step ? xxh3.digest(batch->hash) : checksum;
}

static void encode(Job *job) {
    Batch *batch = job->state;
    size_t count = batch->sizes.count;
    uint64_t *checksums = job->results.at, *savings = checksums + count;
    Cursor source = {job->from.at, 0}, room = {job->to.at, 0};
    Stopwatch watch = {0};
    for (size_t i = 0; i < count; i++) {
        uint64_t size_bytes = batch->sizes.at[i];
        Cursor from = batch->has_source ? source : room;
        Change change = batch->has_source ? COPY : LEAVE;
        if (batch->packs) {
            uint64_t began_ns = start_timing(&watch);
            savings[i] = pack_block(from, room, size_bytes, batch->raw_bytes, batch->scratch);
            stop_timing(&watch, began_ns, size_bytes);
            from = room, change = LEAVE;
        }
        uint8_t *seal = batch->cipher ? batch->seals + i * SEAL_BYTES : NULL;
        if (seal) begin_block(batch->cipher, batch->names + i * NAME_BYTES, seal), change = CIPHER;
        checksums[i] = stream(job, from, room, stored_bytes(size_bytes, savings[i]), change, &batch->seeds.at[i]);
        if (seal && !end_block(batch->cipher, seal)) job->results.count = 0;
        if (batch->has_source) source = moved_on(source, size_bytes);
        room = moved_on(room, size_bytes);
    }
    settle_moves();
    savings[count] = total_ns(&watch);
}

/* Where one block of a batch lies. Decoding has two of these: verifying may run ahead of restoring. */
typedef struct {
    size_t at;
    Cursor source, room, onward;
} Place;

static void next_block(const Batch *batch, Place *place) {
    uint64_t size_bytes = batch->sizes.at[place->at];
    if (batch->has_source) place->source = moved_on(place->source, stored_bytes(size_bytes, batch->savings.at[place->at]));
    if (batch->own) place->onward = moved_on(place->onward, size_bytes);
    place->room = moved_on(place->room, size_bytes);
    place->at++;
}

/* An encrypted block is left decrypted, in its room. */
static bool verify(const Job *job, const Place *place) {
    Batch *batch = job->state;
    size_t i = place->at;
    uint64_t length = stored_bytes(batch->sizes.at[i], batch->savings.at[i]);
    Cursor from = batch->has_source ? place->source : place->room;
    if (!batch->cipher) return stream(job, from, from, length, LEAVE, &batch->seeds.at[i]) == batch->checksums.at[i];
    begin_block(batch->cipher, batch->names + i * NAME_BYTES, batch->seals + i * SEAL_BYTES);
    stream(job, from, place->room, length, CIPHER, NULL);
    return end_block(batch->cipher, batch->seals + i * SEAL_BYTES);
}

static uint64_t restore(const Job *job, const Place *place, bool delivers, Stopwatch *watch) {
    Batch *batch = job->state;
    uint64_t size_bytes = batch->sizes.at[place->at], saving = batch->savings.at[place->at];
    bool is_outside = batch->has_source && !batch->cipher, skips_room = delivers && !batch->keeps;
    Cursor from = is_outside ? place->source : place->room, to = skips_room ? place->onward : place->room;
    if (saving) {
        uint64_t began_ns = start_timing(watch);
        bool bypasses = skips_room && job->size_bytes >= OUTGROWS_CACHES_BYTES;
        bool is_unpacked = unpack_block(from, to, size_bytes, saving, bypasses, batch->scratch);
        stop_timing(watch, began_ns, size_bytes);
        if (!is_unpacked) return FAILED;
    } else if (is_outside || skips_room) {
        stream(job, from, to, size_bytes, COPY, NULL);
    }
    if (delivers && !skips_room) stream(job, saving ? to : from, place->onward, size_bytes, COPY, NULL);
    return delivers ? DELIVERED : IN_ROOM;
}

static uint8_t gate_before(const Batch *batch) {
    return batch->own ? __atomic_load_n(batch->before, __ATOMIC_ACQUIRE) : UNKNOWN;
}

static void decode(Job *job) {
    Batch *batch = job->state;
    size_t count = batch->sizes.count;
    uint64_t *results = job->results.at;
    Place verified = {0, {job->from.at, 0}, {job->to.at, 0}, {batch->onward.at, 0}}, restored = verified;
    Stopwatch watch = {0};
    bool is_whole = true, delivers = true;
    uint8_t before = gate_before(batch);
    while (restored.at < count) {
        /* While another thread checks the batch before, this one verifies ahead and delivers nothing. */
        if (verified.at < count && (verified.at == restored.at || before == CHECKING)) {
            is_whole &= results[verified.at] = verify(job, &verified);
            next_block(batch, &verified);
            if (before == CHECKING) before = gate_before(batch);
            if (verified.at < count) continue;
            for (int polls = 0; before == CHECKING && polls < MAX_POLLS; polls++, before = gate_before(batch))
                nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
            if (batch->own) __atomic_store_n(batch->own, is_whole && before == WHOLE ? WHOLE : UNKNOWN, __ATOMIC_RELEASE);
        }
        uint64_t *result = &results[restored.at];
        if (*result) *result = restore(job, &restored, delivers && before == WHOLE, &watch);
        delivers = *result == DELIVERED;
        next_block(batch, &restored);
    }
    settle_moves();
    results[count] = total_ns(&watch);
}

static bool read_secrets(Batch *batch, PyObject *secrets, bool encrypts) {
    const char *key, *names;
    Py_ssize_t key_bytes, names_bytes, count = batch->sizes.count;
    PyObject *seals;
    if (secrets == Py_None) return true;
    if (!PyArg_ParseTuple(secrets, "y#y#Y", &key, &key_bytes, &names, &names_bytes, &seals)) return false;
    if (key_bytes != SECRET_BYTES || names_bytes != count * NAME_BYTES || PyByteArray_Size(seals) != count * SEAL_BYTES)
        return refuse("the key, or a block's name or seal, is missing");
    batch->names = (const uint8_t *)names, batch->seals = (uint8_t *)PyByteArray_AsString(seals);
    return (batch->cipher = open_cipher((const uint8_t *)key, encrypts));
}

static bool read_exactly(Numbers *runs, PyObject *places, uint64_t size_bytes) {
    uint64_t found_bytes;
    return read_places(runs, places, &found_bytes) && (found_bytes == size_bytes || refuse("the places do not fit the blocks"));
}

/* Read what both directions are given. */
static Batch *new_batch(Job *job, PyObject *room, PyObject *sizes, PyObject *seeds, size_t results_per_block) {
    if (!xxh3.whole) return (Batch *)refuse("XXH3 is missing");
    Batch *batch = job->state = PyMem_Calloc(1, sizeof *batch);
    if (!batch) return (Batch *)PyErr_NoMemory();
    job->free_state = free_batch;
    if (!(batch->hash = xxh3.create())) return (Batch *)PyErr_NoMemory();
    if (!read_numbers(&batch->sizes, sizes, UINT32_MAX) || !read_numbers(&batch->seeds, seeds, UINT64_MAX)) return NULL;
    if (batch->seeds.count != batch->sizes.count) return (Batch *)refuse("a block's seed is missing");
    for (size_t i = 0; i < batch->sizes.count; i++) {
        if (!batch->sizes.at[i]) return (Batch *)refuse("a block is empty");
        job->size_bytes += batch->sizes.at[i];
    }
    size_t results = results_per_block * batch->sizes.count + 1;
    if (!read_exactly(&job->to, room, job->size_bytes) || !make_room(&job->results, results)) return NULL;
    memset(job->results.at, 0, (job->results.count = results) * sizeof *job->results.at);
    return batch;
}

static bool make_scratch(Batch *batch) {
    uint64_t largest = 0;
    for (size_t i = 0; i < batch->sizes.count; i++) largest = batch->sizes.at[i] > largest ? batch->sizes.at[i] : largest;
    return (batch->scratch = PyMem_Malloc(batch->scratch_bytes = packing_scratch_bytes(largest))) || PyErr_NoMemory();
}

FUNCTION(encode_blocks) {
    PyObject *source, *room, *sizes, *seeds, *raw_bytes, *secrets;
    ARGUMENTS("OOOOOO", &source, &room, &sizes, &seeds, &raw_bytes, &secrets);
    JOB(job, encode);
    Batch *batch = new_batch(job, room, sizes, seeds, 2);
    if (!batch || !read_secrets(batch, secrets, true)) return NULL;
    if ((batch->has_source = source != Py_None) && !read_exactly(&job->from, source, job->size_bytes)) return NULL;
    if ((batch->packs = raw_bytes != Py_None)) {
        batch->raw_bytes = PyLong_AsSize_t(raw_bytes);
        if (PyErr_Occurred() || !make_scratch(batch)) return NULL;
    }
    return Py_NewRef(job_object);
}

FUNCTION(decode_blocks) {
    PyObject *source, *room, *sizes, *seeds, *checksums, *savings, *secrets, *onward, *places, *before, *own;
    ARGUMENTS("OOOOOOOO", &source, &room, &sizes, &seeds, &checksums, &savings, &secrets, &onward);
    JOB(job, decode);
    Batch *batch = new_batch(job, room, sizes, seeds, 1);
    if (!batch || !read_secrets(batch, secrets, false) || !read_numbers(&batch->checksums, checksums, UINT64_MAX) ||
        !read_numbers(&batch->savings, savings, MAX_SAVING))
        return NULL;
    size_t count = batch->sizes.count;
    if (batch->checksums.count != count || batch->savings.count != count) return refuse("a checksum or a saving is missing");
    uint64_t all_stored_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t length = stored_bytes(batch->sizes.at[i], batch->savings.at[i]);
        if (batch->savings.at[i] && length >= batch->sizes.at[i]) return refuse("a packed block is no smaller than raw");
        all_stored_bytes += length;
    }
    if (all_stored_bytes < job->size_bytes && !make_scratch(batch)) return NULL;
    if ((batch->has_source = source != Py_None) && !read_exactly(&job->from, source, all_stored_bytes)) return NULL;
    if (onward != Py_None) {
        int keeps;
        if (!PyArg_ParseTuple(onward, "OpYY", &places, &keeps, &before, &own)) return NULL;
        if (!read_exactly(&batch->onward, places, job->size_bytes)) return NULL;
        if (PyByteArray_Size(before) != 1 || PyByteArray_Size(own) != 1) return refuse("a gate is one byte");
        batch->before = (uint8_t *)PyByteArray_AsString(before), batch->own = (uint8_t *)PyByteArray_AsString(own);
        batch->keeps = keeps;
    }
    return Py_NewRef(job_object);
}
