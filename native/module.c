/* The module, and moving values between Python and C. */
#include "native.h"

void free_numbers(Numbers *numbers) { PyMem_Free(numbers->at); }

void free_object(PyObject **object) { Py_XDECREF(*object); }

PyObject *refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

bool append(PyObject *list, PyObject *fresh) {
    OBJECT(item) = fresh;
    return item && PyList_Append(list, item) == 0;
}

bool make_room(Numbers *numbers, size_t extra) {
    if (numbers->count + extra <= numbers->room) return true;
    size_t room = 2 * numbers->count + extra;
    uint64_t *at = PyMem_Realloc(numbers->at, room * sizeof *at);
    if (!at) return PyErr_NoMemory();
    numbers->at = at;
    numbers->room = room;
    return true;
}

bool read_numbers(Numbers *numbers, PyObject *iterable, uint64_t most) {
    bool listed = PyList_CheckExact(iterable); /* nothing below runs Python, so a list cannot change meanwhile */
    OBJECT(items) = listed ? Py_NewRef(iterable) : PySequence_Tuple(iterable);
    if (!items) return false;
    size_t count = Py_SIZE(items);
    if (!make_room(numbers, count)) return false;
    for (size_t i = 0; i < count; i++) {
        uint64_t number = PyLong_AsSize_t(listed ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i));
        if (number == UINT64_MAX && PyErr_Occurred()) return false;
        if (number > most) return PyErr_Format(PyExc_IndexError, "%zu is out of range", (size_t)number);
        numbers->at[numbers->count++] = number;
    }
    return true;
}

PyObject *as_list(const uint64_t *numbers, size_t count) {
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *number = PyLong_FromSize_t(numbers[i]);
        if (!number || PyList_SetItem(list, i, number) < 0) Py_CLEAR(list);
    }
    return list;
}

/* An `item_bytes` of 0 takes any of the unsigned arrays that the package uses. */
bool borrow(Py_buffer *view, PyObject *owner, const char *attribute, size_t item_bytes, size_t *shortest) {
    OBJECT(array) = attribute ? PyObject_GetAttrString(owner, attribute) : Py_NewRef(owner);
    if (!array || PyObject_GetBuffer(array, view, PyBUF_CONTIG) < 0) return false;
    size_t found = view->itemsize;
    if (!view->len || (item_bytes ? found != item_bytes : found != 1 && found != 4 && found != 8))
        return refuse("an array is empty, or has items of the wrong size");
    if (view->len / found < *shortest) *shortest = view->len / found;
    return true;
}

_Static_assert(sizeof(size_t) == sizeof(uint64_t), "kvtier needs a 64-bit machine");

#define METHOD(name) {#name, name, METH_VARARGS, NULL},
static PyMethodDef methods[] = {FUNCTIONS(METHOD){NULL, NULL, 0, NULL}};
static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "kvtier._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
