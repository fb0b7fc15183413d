/* kvtier._native: C versions of the Python loops that run once for each block.
 *
 * Each C version has the name of a function that is marked @with_c_version in the package, with Class_method for a
 * method. The Python is the reference and has the documentation. A C version keeps no state and decides nothing: it
 * works on the same arrays, and leaves them as the Python would. The C version of a @with_c_job function returns a Job,
 * which jobs.c runs.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "cursor.h"

/* The headers of Python 3.12 return None without a new reference, even to a module that is built for 3.11. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* From 3.13 the headers ignore PY_SSIZE_T_CLEAN. Before 3.13, the function that they then call refuses a '#' format. */
PyAPI_FUNC(int) _PyArg_ParseTuple_SizeT(PyObject *args, const char *format, ...);
PyAPI_FUNC(PyObject *) _Py_BuildValue_SizeT(const char *format, ...);
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define Py_BuildValue _Py_BuildValue_SizeT

#define FUNCTION(name) PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)
#define ARGUMENTS(...) if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define AT_EXIT(function) __attribute__((cleanup(function)))

/* Integers that belong to one call. */
typedef struct {
    uint64_t *at;
    size_t count, room;
} Numbers;

void free_numbers(Numbers *numbers);
bool make_room(Numbers *numbers, size_t extra);
bool read_numbers(Numbers *numbers, PyObject *iterable, uint64_t most);
PyObject *as_list(const uint64_t *numbers, size_t count);

void free_object(PyObject **object);
bool borrow(Py_buffer *view, PyObject *owner, const char *attribute, size_t item_bytes, size_t *shortest);
PyObject *refuse(const char *message);
bool append(PyObject *list, PyObject *fresh);

#define NUMBERS(name) AT_EXIT(free_numbers) Numbers name = {0}
#define OBJECT(name) AT_EXIT(free_object) PyObject *name
#define VIEW(name) AT_EXIT(PyBuffer_Release) Py_buffer name = {0}

static inline bool intern(PyObject **name, const char *text) {
    return *name || !text || (*name = PyUnicode_InternFromString(text));
}

/* Borrow `owner` itself, or an attribute of it. Its name is kept, since to make it takes longer than a short loop. */
#define BORROW(view, owner, attribute, item_bytes, shortest)                                                   \
    VIEW(view);                                                                                                \
    static PyObject *view##_name;                                                                              \
    if (!intern(&view##_name, attribute)) return NULL;                                                         \
    OBJECT(view##_array) = view##_name ? PyObject_GetAttr(owner, view##_name) : Py_NewRef(owner);              \
    if (!view##_array || !borrow(&view, view##_array, NULL, item_bytes, shortest)) return NULL

/* An array with an entry for each slot. It lowers the local `limit`. */
#define COLUMN(type, name, owner, attribute)                     \
    BORROW(name##_view, owner, attribute, sizeof(type), &limit); \
    type *name = name##_view.buf

/* Slots that are safe to use on every column declared so far. */
#define SLOTS(name, iterable) \
    NUMBERS(name);            \
    if (!read_numbers(&name, iterable, limit - 1)) return NULL

#define FUNCTIONS(each)                                                                                   \
    each(pick) each(extremes) each(fill) each(scatter) each(bump) each(having) each(lacking)              \
    each(pick_bytes) each(scatter_bytes) each(zero_padding) each(read_cached)                             \
    each(KeyTable_find_all) each(KeyTable_alike) each(KeyTable__intern) each(KeyTable__remove)            \
    each(KeyTable__folded) each(evenly_spaced)                                                            \
    each(KeyTable__split) each(Tree_attach) each(Tree_detach) each(Tree_paths)                            \
    each(Queues_push) each(Queues_wake) each(Queues_evict) each(Queues_forget)                            \
    each(merge) each(copy_runs) each(copy_vectors) each(cut_commands) each(plain_runs)                    \
    each(on_whole_pages) each(use_sha256) each(scoped_keys) each(chained_keys) each(pack_list)            \
    each(use_xxh3) each(intact_rows) each(describe_blocks) each(encode_extents)                           \
    each(packing_kernels) each(pack_runs) each(unpack_runs)                                               \
    each(use_aes) each(encode_blocks) each(decode_blocks)                                                 \
    each(perform) each(open_line) each(post) each(serve) each(collect) each(stop)

#define DECLARE(name) FUNCTION(name);
FUNCTIONS(DECLARE)

/* Flatten blocks into (address, length) pairs. They are lists of runs, or an array of them. */
bool read_places(Numbers *runs, PyObject *places, uint64_t *total_bytes);

/* Work on memory that needs nothing more from Python. */
typedef struct Job {
    void (*run)(struct Job *job);
    uint64_t size_bytes;
    Numbers from, to, results;
    void *state;
    int (*free_state)(void *state);
    PyObject *ticket;
    struct Job *next;
} Job;

PyObject *new_job(Job **job, void (*run)(Job *));

#define JOB(name, run)                              \
    Job *name;                                      \
    OBJECT(name##_object) = new_job(&name, run);    \
    if (!name##_object) return NULL

/* The xxhash package's own functions. */
typedef struct {
    uint64_t (*whole)(const void *bytes, size_t length, uint64_t seed);
    void *(*create)(void);
    int (*reset)(void *state, uint64_t seed);
    int (*update)(void *state, const void *bytes, size_t length);
    uint64_t (*digest)(const void *state);
    int (*destroy)(void *state);
} Xxh3;

extern Xxh3 xxh3;
bool checksum_of(const void *bytes, size_t length, uint64_t seed, uint64_t *checksum);
