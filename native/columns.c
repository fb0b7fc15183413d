/* kvtier/columns.py */
#include "native.h"

#define ANY_COLUMN(name, array) \
    VIEW(name);                 \
    if (!borrow(&name, array, NULL, 0, &limit)) return NULL

static uint64_t load(const Py_buffer *column, size_t slot) {
    if (column->itemsize == 1) return ((uint8_t *)column->buf)[slot];
    return column->itemsize == 4 ? ((uint32_t *)column->buf)[slot] : ((uint64_t *)column->buf)[slot];
}

static bool store(Py_buffer *column, size_t slot, uint64_t value) {
    if (column->itemsize < 8 && value >> 8 * column->itemsize)
        return PyErr_Format(PyExc_OverflowError, "the value for slot %zu does not fit", slot);
    if (column->itemsize == 1) ((uint8_t *)column->buf)[slot] = value;
    else if (column->itemsize == 4) ((uint32_t *)column->buf)[slot] = value;
    else ((uint64_t *)column->buf)[slot] = value;
    return true;
}

FUNCTION(pick) {
    PyObject *array, *given;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OO", &array, &given);
    ANY_COLUMN(column, array);
    SLOTS(slots, given);
    for (size_t i = 0; i < slots.count; i++) slots.at[i] = load(&column, slots.at[i]);
    return as_list(slots.at, slots.count);
}

FUNCTION(extremes) {
    PyObject *array, *given;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OO", &array, &given);
    ANY_COLUMN(column, array);
    SLOTS(slots, given);
    uint64_t least = slots.count ? UINT64_MAX : 0, most = 0;
    for (size_t i = 0; i < slots.count; i++) {
        uint64_t value = load(&column, slots.at[i]);
        if (value < least) least = value;
        if (value > most) most = value;
    }
    return Py_BuildValue("kk", least, most);
}

FUNCTION(fill) {
    PyObject *array, *given;
    unsigned long long value;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OOK", &array, &given, &value);
    ANY_COLUMN(column, array);
    SLOTS(slots, given);
    for (size_t i = 0; i < slots.count; i++)
        if (!store(&column, slots.at[i], value)) return NULL;
    Py_RETURN_NONE;
}

FUNCTION(scatter) {
    PyObject *array, *given, *given_values;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OOO", &array, &given, &given_values);
    ANY_COLUMN(column, array);
    SLOTS(slots, given);
    NUMBERS(values);
    if (!read_numbers(&values, given_values, UINT64_MAX)) return NULL;
    if (values.count != slots.count) return refuse("each slot needs one value");
    for (size_t i = 0; i < slots.count; i++)
        if (!store(&column, slots.at[i], values.at[i])) return NULL;
    Py_RETURN_NONE;
}

FUNCTION(bump) {
    PyObject *array, *given;
    Py_ssize_t change;
    size_t limit = SIZE_MAX, zeros = 0;
    ARGUMENTS("OOn", &array, &given, &change);
    ANY_COLUMN(column, array);
    SLOTS(slots, given);
    for (size_t i = 0; i < slots.count; i++) {
        uint64_t slot = slots.at[i], value = load(&column, slot) + change;
        if (!store(&column, slot, value)) return NULL;
        if (!value) slots.at[zeros++] = slot;
    }
    return as_list(slots.at, zeros);
}

static PyObject *sifted(PyObject *args, bool set) {
    PyObject *array, *given;
    size_t limit = SIZE_MAX, kept = 0;
    ARGUMENTS("OO", &array, &given);
    ANY_COLUMN(column, array);
    SLOTS(slots, given);
    for (size_t i = 0; i < slots.count; i++)
        if ((load(&column, slots.at[i]) != 0) == set) slots.at[kept++] = slots.at[i];
    return as_list(slots.at, kept);
}

FUNCTION(having) { return sifted(args, true); }

FUNCTION(lacking) { return sifted(args, false); }

/* A column whose items are `width` bytes each. */
#define WIDE_COLUMN(name, array, width)                                                \
    VIEW(name);                                                                        \
    if (!borrow(&name, array, NULL, 1, &limit)) return NULL;                           \
    if (width < 1 || (size_t)width > limit) return refuse("the width does not fit");   \
    limit /= width

FUNCTION(pick_bytes) {
    PyObject *array, *given;
    Py_ssize_t width;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OnO", &array, &width, &given);
    WIDE_COLUMN(items, array, width);
    SLOTS(slots, given);
    PyObject *picked = PyBytes_FromStringAndSize(NULL, slots.count * width);
    char *to = picked ? PyBytes_AsString(picked) : NULL;
    for (size_t i = 0; to && i < slots.count; i++) memcpy(to + i * width, (char *)items.buf + slots.at[i] * width, width);
    return picked;
}

FUNCTION(scatter_bytes) {
    PyObject *array, *given;
    const char *values;
    Py_ssize_t width, length;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OnOy#", &array, &width, &given, &values, &length);
    WIDE_COLUMN(items, array, width);
    SLOTS(slots, given);
    if ((size_t)(length / width) < slots.count) return refuse("each slot needs one value");
    for (size_t i = 0; i < slots.count; i++) memcpy((char *)items.buf + slots.at[i] * width, values + i * width, width);
    Py_RETURN_NONE;
}
