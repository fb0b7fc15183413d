/* kvtier/keys.py. The hashing is that of hashlib's own OpenSSL, called by address. */
#include "native.h"

#define KEY_BYTES 16

typedef struct {
    uint64_t words[32]; /* OpenSSL's SHA256_CTX takes 14 */
} State;

static struct {
    int (*start)(State *state);
    int (*update)(State *state, const void *bytes, size_t length);
    int (*finish)(unsigned char *digest, State *state);
} sha256;

FUNCTION(use_sha256) {
    uintptr_t at[3];
    ARGUMENTS("kkk", &at[0], &at[1], &at[2]);
    _Static_assert(sizeof at == sizeof sha256, "an address for each function");
    memcpy(&sha256, at, sizeof at);
    Py_RETURN_NONE;
}

static bool start(State *state, const char *bytes, size_t length) {
    if (!sha256.start) return refuse("SHA-256 is missing");
    sha256.start(state);
    sha256.update(state, bytes, length);
    return true;
}

static PyObject *key_of(State state) {
    unsigned char digest[32];
    sha256.finish(digest, &state);
    return PyBytes_FromStringAndSize((char *)digest, KEY_BYTES);
}

FUNCTION(scoped_keys) {
    const char *scope;
    Py_ssize_t length;
    PyObject *given;
    State scoped;
    ARGUMENTS("y#O", &scope, &length, &given);
    OBJECT(names) = PySequence_Tuple(given);
    OBJECT(keys) = names ? PyList_New(0) : NULL;
    if (!keys || !start(&scoped, scope, length)) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(names); i++) {
        VIEW(name);
        if (PyObject_GetBuffer(PyTuple_GetItem(names, i), &name, PyBUF_SIMPLE) < 0)
            return PyErr_Format(PyExc_TypeError, "name %zd is not bytes", i);
        State state = scoped;
        sha256.update(&state, name.buf, name.len);
        if (!append(keys, key_of(state))) return NULL;
    }
    return Py_NewRef(keys);
}

FUNCTION(chained_keys) {
    const char *scope;
    Py_ssize_t length, step;
    State state;
    VIEW(packed);
    ARGUMENTS("y#y*n", &scope, &length, &packed, &step);
    if (step < 1) return refuse("a chunk is empty");
    OBJECT(keys) = PyList_New(0);
    if (!keys || !start(&state, scope, length)) return NULL;
    for (Py_ssize_t at = 0; step <= packed.len - at; at += step) {
        sha256.update(&state, (char *)packed.buf + at, step);
        if (!append(keys, key_of(state))) return NULL;
    }
    return Py_NewRef(keys);
}

FUNCTION(pack_list) {
    PyObject *tokens;
    ARGUMENTS("O", &tokens);
    bool listed = PyList_Check(tokens);
    Py_ssize_t count = listed ? PyList_Size(tokens) : PyTuple_Size(tokens);
    OBJECT(packed) = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * sizeof(uint32_t));
    if (!packed) return NULL;
    char *bytes = PyBytes_AsString(packed);
    for (Py_ssize_t i = 0; i < count; i++) {
        /* A token's own __index__ may change the list, so each is fetched afresh and held. */
        OBJECT(token) = Py_XNewRef(listed ? PyList_GetItem(tokens, i) : PyTuple_GetItem(tokens, i));
        long id = token ? PyLong_AsLong(token) : -1;
        if (id < 0 || id > UINT32_MAX) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_OverflowError, "%ld", id);
        uint32_t word = id;
        memcpy(bytes + i * sizeof word, &word, sizeof word);
    }
    return Py_NewRef(packed);
}
