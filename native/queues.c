/* kvtier/eviction/queues.py */
#include "native.h"

enum { QUEUE_COUNT = 8 }; /* FIRST_SLOT */

typedef struct {
    uint8_t *where;
    uint32_t *cost, *newer, *older;
    uint64_t *total;
} Queues;

#define QUEUES(name, self)                                                            \
    size_t limit = SIZE_MAX, queue_count = SIZE_MAX;                                  \
    COLUMN(uint8_t, where, self, "where");                                            \
    COLUMN(uint32_t, cost, self, "cost");                                             \
    COLUMN(uint32_t, newer, self, "_newer");                                          \
    COLUMN(uint32_t, older, self, "_older");                                          \
    BORROW(total, self, "total", sizeof(uint64_t), &queue_count);                     \
    if (queue_count != QUEUE_COUNT) return refuse("FIRST_SLOT has changed");          \
    Queues name = {where, cost, newer, older, total.buf}

static bool is_route(const uint8_t *route, Py_ssize_t length) {
    bool valid = length == QUEUE_COUNT;
    for (Py_ssize_t i = 0; i < length; i++) valid &= route[i] < QUEUE_COUNT;
    return valid || refuse("a route names a queue for each queue");
}

static void move(Queues *q, uint32_t slot, uint8_t queue, uint32_t cost) {
    if (q->where[slot]) q->total[q->where[slot]] -= q->cost[slot];
    uint32_t after = q->newer[slot];
    if (after) {
        q->newer[q->older[after] = q->older[slot]] = after;
        q->newer[slot] = 0;
    }
    if (!(q->where[slot] = queue)) return;
    uint32_t youngest = q->older[queue];
    q->newer[youngest] = q->older[queue] = slot;
    q->newer[slot] = queue, q->older[slot] = youngest;
    q->total[queue] += q->cost[slot] = cost;
}

static void wake(Queues *q, uint32_t slot) {
    uint8_t queue = q->where[slot];
    if (!queue || q->newer[slot]) return;
    uint32_t after = q->newer[queue];
    q->newer[queue] = q->older[after] = slot;
    q->newer[slot] = after, q->older[slot] = queue;
}

static uint32_t oldest_free(Queues *q, uint8_t queue, const uint32_t *refs) {
    uint32_t slot = q->newer[queue];
    while (slot != queue && refs[slot]) {
        uint32_t after = q->newer[slot];
        q->newer[slot] = 0;
        slot = after;
    }
    q->newer[queue] = slot, q->older[slot] = queue;
    return slot == queue ? 0 : slot;
}

FUNCTION(Queues_push) {
    PyObject *self, *given, *given_costs;
    const uint8_t *route;
    Py_ssize_t route_length;
    ARGUMENTS("OOy#O", &self, &given, &route, &route_length, &given_costs);
    QUEUES(queues, self);
    SLOTS(slots, given);
    NUMBERS(costs);
    bool own = given_costs == Py_None;
    if (!is_route(route, route_length) || (!own && !read_numbers(&costs, given_costs, UINT32_MAX))) return NULL;
    if (!own && costs.count != slots.count) return refuse("each slot needs one cost");
    for (size_t i = slots.count; i--;)
        move(&queues, slots.at[i], route[where[slots.at[i]]], own ? cost[slots.at[i]] : costs.at[i]);
    Py_RETURN_NONE;
}

FUNCTION(Queues_wake) {
    PyObject *self, *given;
    ARGUMENTS("OO", &self, &given);
    QUEUES(queues, self);
    SLOTS(slots, given);
    for (size_t i = 0; i < slots.count; i++) wake(&queues, slots.at[i]);
    Py_RETURN_NONE;
}

FUNCTION(Queues_evict) {
    PyObject *self, *given_refs, *given_parents;
    unsigned char first, second;
    long long need_bytes, keep_bytes;
    const uint8_t *route;
    Py_ssize_t route_length;
    ARGUMENTS("OL(bb)Ly#OO", &self, &need_bytes, &first, &second, &keep_bytes, &route, &route_length, &given_refs,
              &given_parents);
    QUEUES(queues, self);
    size_t slot_count = limit;
    COLUMN(uint32_t, refs, given_refs, NULL);
    COLUMN(uint32_t, parents, given_parents, NULL);
    if (!is_route(route, route_length)) return NULL;
    if (limit < slot_count || first >= QUEUE_COUNT || second >= QUEUE_COUNT) return refuse("no such queue or slot");
    NUMBERS(victims);
    while (need_bytes > 0) {
        bool over = (long long)queues.total[first] > keep_bytes;
        uint32_t victim = oldest_free(&queues, over ? first : second, refs);
        if (!victim && !(victim = oldest_free(&queues, over ? second : first, refs))) break;
        uint32_t parent = parents[victim];
        if (parent >= limit || (parent && !refs[parent])) return refuse("a block has no reference on its parent");
        if (!make_room(&victims, 1)) return NULL;
        victims.at[victims.count++] = victim;
        need_bytes -= cost[victim];
        move(&queues, victim, route[where[victim]], cost[victim]);
        if (parent && !--refs[parent]) wake(&queues, parent);
    }
    return as_list(victims.at, victims.count);
}

FUNCTION(Queues_forget) {
    PyObject *self;
    unsigned char queue;
    long long excess_bytes;
    ARGUMENTS("ObL", &self, &queue, &excess_bytes);
    QUEUES(queues, self);
    if (queue >= QUEUE_COUNT) return refuse("no such queue");
    NUMBERS(forgotten);
    for (uint32_t slot; excess_bytes > 0 && (slot = newer[queue]) != queue; move(&queues, slot, 0, 0)) {
        if (!make_room(&forgotten, 1)) return NULL;
        forgotten.at[forgotten.count++] = slot;
        excess_bytes -= cost[slot];
    }
    return as_list(forgotten.at, forgotten.count);
}
