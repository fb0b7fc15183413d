/* kvtier/index/tree.py */
#include "native.h"

#define TREE(self)                             \
    size_t limit = SIZE_MAX;                   \
    COLUMN(uint32_t, parent, self, "parent");  \
    COLUMN(uint32_t, child, self, "child");    \
    COLUMN(uint32_t, next, self, "_next");     \
    COLUMN(uint32_t, previous, self, "_previous")

FUNCTION(Tree_attach) {
    PyObject *self, *given, *given_parents;
    ARGUMENTS("OOO", &self, &given, &given_parents);
    TREE(self);
    SLOTS(slots, given);
    SLOTS(parents, given_parents);
    if (slots.count != parents.count) return refuse("each slot needs one parent");
    for (size_t i = 0; i < slots.count; i++) {
        uint32_t slot = slots.at[i], above = parents.at[i], ancestor = above;
        while (child[slot] && ancestor && ancestor != slot) ancestor = parent[ancestor];
        if (!above || ancestor == slot) continue;
        uint32_t sibling = child[above];
        parent[slot] = above, next[slot] = sibling, previous[slot] = 0;
        child[above] = previous[sibling] = slot;
    }
    Py_RETURN_NONE;
}

FUNCTION(Tree_detach) {
    PyObject *self, *given;
    ARGUMENTS("OO", &self, &given);
    TREE(self);
    SLOTS(slots, given);
    size_t count = 0;
    for (size_t i = 0; i < slots.count; i++) {
        uint32_t slot = slots.at[i], above = parent[slot], before = previous[slot], after = next[slot];
        if (!above) continue;
        *(before ? &next[before] : &child[above]) = after;
        previous[after] = before;
        parent[slot] = 0;
        slots.at[count++] = above;
    }
    return as_list(slots.at, count);
}

FUNCTION(Tree_paths) {
    PyObject *self, *given, *given_states, *given_ends;
    unsigned char through;
    size_t limit = SIZE_MAX;
    ARGUMENTS("OOObO", &self, &given, &given_states, &through, &given_ends);
    COLUMN(uint32_t, parent, self, "parent");
    size_t slot_count = limit;
    COLUMN(uint8_t, states, given_states, NULL);
    COLUMN(uint8_t, ends, given_ends, NULL);
    if (limit < slot_count) return refuse("a column is shorter than the tree");
    SLOTS(slots, given);
    NUMBERS(found);
    bool whole = true;
    /* A slot that has been found counts as an end, until this returns. */
    for (size_t i = 0; whole && i < slots.count; i++) {
        size_t length = 0;
        for (uint32_t slot = slots.at[i]; slot && states[slot] == through && !ends[slot]; slot = parent[slot]) length++;
        if (!(whole = make_room(&found, length))) break;
        uint32_t slot = slots.at[i];
        for (size_t left = length; left--; slot = parent[slot]) ends[found.at[found.count + left] = slot] = 1;
        found.count += length;
    }
    for (size_t i = 0; i < found.count; i++) ends[found.at[i]] = 0;
    return whole ? as_list(found.at, found.count) : NULL;
}
