/* Work that needs no GIL: kvtier/native.py and kvtier/runtime/native_pool.py. */
#include "native.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Beside a busy Python thread, getting the GIL back takes 5 ms, so work on no more than this keeps it. */
#define KEEPS_GIL_BYTES (1 << 20)

static void free_job(PyObject *capsule) {
    Job *job = PyCapsule_GetPointer(capsule, "job");
    free_numbers(&job->from), free_numbers(&job->to), free_numbers(&job->results);
    if (job->free_state) job->free_state(job->state);
    PyMem_Free(job);
}

PyObject *new_job(Job **job, void (*run)(Job *)) {
    if (!(*job = PyMem_Calloc(1, sizeof **job))) return PyErr_NoMemory();
    (*job)->run = run;
    PyObject *capsule = PyCapsule_New(*job, "job", free_job);
    if (!capsule) PyMem_Free(*job);
    return capsule;
}

static int as_job(PyObject *capsule, Job **job) { return (*job = PyCapsule_GetPointer(capsule, "job")) != NULL; }

FUNCTION(perform) {
    Job *job;
    ARGUMENTS("O&", as_job, &job);
    PyThreadState *thread = job->size_bytes > KEEPS_GIL_BYTES ? PyEval_SaveThread() : NULL;
    job->run(job);
    if (thread) PyEval_RestoreThread(thread);
    return as_list(job->results.at, job->results.count);
}

/* Jobs on their way to a NativePool's threads, and back. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Job *waiting, *last, *finished;
    bool stopped;
    int eventfd;
} Line;

static void free_line(PyObject *capsule) {
    Line *line = PyCapsule_GetPointer(capsule, "line");
    close(line->eventfd);
    PyMem_Free(line);
}

static int as_line(PyObject *capsule, Line **line) { return (*line = PyCapsule_GetPointer(capsule, "line")) != NULL; }

/* Returns the line, and a descriptor that is readable while there is something to collect. */
FUNCTION(open_line) {
    ARGUMENTS("");
    Line *line = PyMem_Malloc(sizeof *line);
    if (!line) return PyErr_NoMemory();
    *line = (Line){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    line->eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    OBJECT(capsule) = line->eventfd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyCapsule_New(line, "line", free_line);
    if (!capsule) PyMem_Free(line);
    return capsule ? Py_BuildValue("Oi", capsule, line->eventfd) : NULL;
}

/* The ticket comes back from `collect`. Until then it lives, and so must hold the job and all that it touches. */
FUNCTION(post) {
    Line *line;
    Job *job;
    PyObject *ticket;
    ARGUMENTS("O&O&O", as_line, &line, as_job, &job, &ticket);
    if (job->ticket) return refuse("the job is under way");
    job->ticket = Py_NewRef(ticket);
    job->next = NULL;
    pthread_mutex_lock(&line->lock);
    *(line->waiting ? &line->last->next : &line->waiting) = job;
    line->last = job;
    pthread_mutex_unlock(&line->lock);
    pthread_cond_signal(&line->changed);
    Py_RETURN_NONE;
}

/* Runs jobs until the line is stopped and empty. */
FUNCTION(serve) {
    Line *line;
    ARGUMENTS("O&", as_line, &line);
    PyThreadState *thread = PyEval_SaveThread();
    for (;;) {
        pthread_mutex_lock(&line->lock);
        while (!line->waiting && !line->stopped) pthread_cond_wait(&line->changed, &line->lock);
        Job *job = line->waiting;
        if (job) line->waiting = job->next;
        pthread_mutex_unlock(&line->lock);
        if (!job) break;
        job->run(job);
        pthread_mutex_lock(&line->lock);
        job->next = line->finished;
        line->finished = job;
        pthread_mutex_unlock(&line->lock);
        eventfd_write(line->eventfd, 1);
    }
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

/* Returns the ticket and the results of each finished job, the latest first. */
FUNCTION(collect) {
    Line *line;
    eventfd_t signals;
    ARGUMENTS("O&", as_line, &line);
    eventfd_read(line->eventfd, &signals);
    pthread_mutex_lock(&line->lock);
    Job *job = line->finished;
    line->finished = NULL;
    pthread_mutex_unlock(&line->lock);
    OBJECT(all) = PyList_New(0);
    if (!all) return NULL;
    for (; job; job = job->next) {
        OBJECT(pair) = Py_BuildValue("NN", job->ticket, as_list(job->results.at, job->results.count));
        if (!pair || PyList_Append(all, pair) < 0) return NULL;
        job->ticket = NULL;
    }
    return Py_NewRef(all);
}

FUNCTION(stop) {
    Line *line;
    ARGUMENTS("O&", as_line, &line);
    pthread_mutex_lock(&line->lock);
    line->stopped = true;
    pthread_mutex_unlock(&line->lock);
    pthread_cond_broadcast(&line->changed);
    Py_RETURN_NONE;
}
