/* Runs of memory: kvtier/memory/buffers.py, pieces.py and drive.py, and kvtier/api/caller_buffers.py */
#include "native.h"

#include "moves.h"

static bool read_runs(Numbers *runs, PyObject *blocks, uint64_t *total_bytes) {
    OBJECT(all) = PySequence_Tuple(blocks);
    if (!all) return false;
    *total_bytes = 0;
    for (Py_ssize_t block = 0, count = PyTuple_Size(all); block < count; block++) {
        OBJECT(own) = PySequence_Tuple(PyTuple_GetItem(all, block));
        if (!own) return false;
        for (Py_ssize_t run = 0; run < PyTuple_Size(own); run++) {
            size_t before = runs->count;
            if (!read_numbers(runs, PyTuple_GetItem(own, run), UINT64_MAX)) return false;
            if (runs->count != before + 2) return refuse("a run is an address and a length");
            *total_bytes += runs->at[before + 1];
        }
    }
    return true;
}

static bool read_merged(Numbers *runs, PyObject *blocks, uint64_t *total_bytes) {
    if (!read_runs(runs, blocks, total_bytes)) return false;
    uint64_t *at = runs->at;
    size_t kept = 0;
    for (size_t i = 0; i < runs->count; i += 2) {
        if (kept && at[kept - 2] + at[kept - 1] == at[i]) at[kept - 1] += at[i + 1];
        else if (at[i + 1]) at[kept] = at[i], at[kept + 1] = at[i + 1], kept += 2;
    }
    runs->count = kept;
    return true;
}

bool read_places(Numbers *runs, PyObject *places, uint64_t *total_bytes) {
    if (!PyObject_CheckBuffer(places)) return read_merged(runs, places, total_bytes);
    VIEW(view);
    if (PyObject_GetBuffer(places, &view, PyBUF_CONTIG_RO) < 0) return false;
    size_t count = view.len / (2 * sizeof *runs->at) * 2;
    if (!make_room(runs, count + 1)) return false;
    memcpy(runs->at, view.buf, (runs->count = count) * sizeof *runs->at);
    *total_bytes = 0;
    for (size_t i = 1; i < count; i += 2) *total_bytes += runs->at[i];
    return true;
}

/* A tuple of integers is in no cycle, and thousands of them would keep the garbage collector busy. */
static PyObject *untracked(PyObject *tuple) {
    if (tuple) PyObject_GC_UnTrack(tuple);
    return tuple;
}

static PyObject *as_run(uint64_t address, uint64_t length) {
    OBJECT(first) = PyLong_FromSize_t(address);
    OBJECT(second) = PyLong_FromSize_t(length);
    return first && second ? untracked(PyTuple_Pack(2, first, second)) : NULL;
}

FUNCTION(zero_padding) {
    PyObject *blocks;
    uint64_t total_bytes, page_bytes = 4096;
    ARGUMENTS("O", &blocks);
    NUMBERS(runs);
    if (!read_runs(&runs, blocks, &total_bytes)) return NULL;
    for (size_t i = 0; i < runs.count; i += 2)
        memset((char *)runs.at[i] + runs.at[i + 1], 0, -runs.at[i + 1] % page_bytes);
    Py_RETURN_NONE;
}

FUNCTION(merge) {
    PyObject *blocks;
    uint64_t total_bytes;
    ARGUMENTS("O", &blocks);
    NUMBERS(runs);
    OBJECT(merged) = PyList_New(0);
    if (!merged || !read_merged(&runs, blocks, &total_bytes)) return NULL;
    for (size_t i = 0; i < runs.count; i += 2)
        if (!append(merged, as_run(runs.at[i], runs.at[i + 1]))) return NULL;
    return Py_NewRef(merged);
}

FUNCTION(on_whole_pages) {
    PyObject *blocks;
    uint64_t page_bytes, total_bytes, bits = 0;
    ARGUMENTS("Ok", &blocks, &page_bytes);
    NUMBERS(runs);
    if (!read_runs(&runs, blocks, &total_bytes)) return NULL;
    for (size_t i = 0; i < runs.count; i++) bits |= runs.at[i];
    return PyBool_FromLong(!(bits & (page_bytes - 1)));
}

static void copy(Job *job) {
    Cursor source = {job->from.at, 0}, dest = {job->to.at, 0};
    for (uint64_t left = job->size_bytes, step; left; left -= step) {
        step = ahead(&dest, ahead(&source, left));
        move(job, (char *)advance(&dest, step), (char *)advance(&source, step), step);
    }
    settle_moves();
}

FUNCTION(copy_runs) {
    PyObject *from, *to;
    uint64_t to_bytes;
    ARGUMENTS("OO", &from, &to);
    JOB(job, copy);
    if (!read_merged(&job->from, from, &job->size_bytes) || !read_merged(&job->to, to, &to_bytes)) return NULL;
    return job->size_bytes == to_bytes ? Py_NewRef(job_object) : refuse("the two sides of a copy differ in length");
}

FUNCTION(copy_vectors) {
    PyObject *array, *blocks;
    int gather;
    uint64_t other_bytes;
    ARGUMENTS("OOp", &array, &blocks, &gather);
    JOB(job, copy);
    Numbers *own = gather ? &job->from : &job->to, *other = gather ? &job->to : &job->from;
    if (!read_merged(other, blocks, &other_bytes) || !read_places(own, array, &job->size_bytes)) return NULL;
    return job->size_bytes == other_bytes ? Py_NewRef(job_object) : refuse("the two sides of a copy differ in length");
}

FUNCTION(cut_commands) {
    PyObject *given_extents, *given_memory;
    Py_ssize_t most_bytes, most_runs;
    uint64_t left, memory_bytes;
    ARGUMENTS("OOnn", &given_extents, &given_memory, &most_bytes, &most_runs);
    NUMBERS(extents);
    NUMBERS(memory);
    OBJECT(commands) = PyList_New(0);
    if (!commands || !read_merged(&extents, given_extents, &left) || !read_merged(&memory, given_memory, &memory_bytes))
        return NULL;
    if (left > memory_bytes || most_bytes < 1 || most_runs < 1) return refuse("the extents do not fit");
    Cursor drive = {extents.at, 0}, buffer = {memory.at, 0};
    while (left) {
        OBJECT(runs) = PyList_New(0);
        if (!runs) return NULL;
        uint64_t room = ahead(&drive, most_bytes), size = 0;
        for (uint64_t step; size < room && PyList_Size(runs) < most_runs; size += step) {
            step = ahead(&buffer, room - size);
            if (!append(runs, as_run(advance(&buffer, step), step))) return NULL;
        }
        if (!append(commands, Py_BuildValue("kOk", advance(&drive, size), runs, size))) return NULL;
        left -= size;
    }
    return Py_NewRef(commands);
}

FUNCTION(plain_runs) {
    PyObject *blocks;
    int writable;
    ARGUMENTS("O!p", &PyTuple_Type, &blocks, &writable);
    OBJECT(runs) = PyList_New(0);
    OBJECT(sizes) = PyList_New(0);
    if (!runs || !sizes) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(blocks); i++) {
        VIEW(view);
        if (PyObject_GetBuffer(PyTuple_GetItem(blocks, i), &view, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0) {
            PyErr_Clear();
            Py_RETURN_NONE;
        }
        OBJECT(run) = as_run((uintptr_t)view.buf, view.len);
        if (!run || !append(runs, untracked(PyTuple_Pack(1, run)))) return NULL;
        if (PyList_Append(sizes, PyTuple_GetItem(run, 1)) < 0) return NULL;
    }
    return PyTuple_Pack(2, runs, sizes);
}
