/* kvtier/runtime/libc.py */
#include "native.h"

#include <unistd.h>

FUNCTION(read_cached) {
    int fd;
    Py_ssize_t size_bytes, offset;
    ARGUMENTS("inn", &fd, &size_bytes, &offset);
    if (size_bytes < 0) return refuse("the size is negative");
    PyObject *found = PyBytes_FromStringAndSize(NULL, size_bytes);
    if (!found) return NULL;
    char *bytes = PyBytes_AsString(found);
    ssize_t read_bytes = pread(fd, bytes, size_bytes, offset);
    if (read_bytes < 0) read_bytes = 0;
    memset(bytes + read_bytes, 0, size_bytes - read_bytes);
    return found;
}
