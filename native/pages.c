/* kvtier/memory/pages.py */
#include "native.h"

/* A tuple of numbers can be part of no cycle. The collector would only find that out by visiting each. */
static PyObject *outside_the_collector(PyObject *tuple) {
    if (tuple) PyObject_GC_UnTrack(tuple);
    return tuple;
}

FUNCTION(evenly_spaced) {
    unsigned long start, stride_bytes;
    Py_ssize_t count;
    PyObject *size_bytes;
    ARGUMENTS("kknO!", &start, &stride_bytes, &count, &PyLong_Type, &size_bytes);
    OBJECT(blocks) = PyList_New(0);
    if (!blocks) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        OBJECT(address) = PyLong_FromUnsignedLong(start + i * stride_bytes);
        OBJECT(run) = address ? outside_the_collector(PyTuple_Pack(2, address, size_bytes)) : NULL;
        if (!run || !append(blocks, outside_the_collector(PyTuple_Pack(1, run)))) return NULL;
    }
    return Py_NewRef(blocks);
}
