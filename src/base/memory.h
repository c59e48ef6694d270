/* Host memory: an allocator that is passed in, so that tests can fail it, and arenas on top of it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MEMORY_ALIGNMENT = 64 };

typedef struct allocator {
    /* Thread-safe. Returns uninitialised memory aligned to MEMORY_ALIGNMENT, or NULL. */
    void *(*allocate)(void *self, size_t size_bytes);
    void (*release)(void *self, void *memory);
    void *self;
} allocator;

extern const allocator system_allocator;

void *memory_allocate(const allocator *from, size_t size_bytes);
/* NULL also when the size overflows. */
void *memory_zeroed(const allocator *from, size_t count, size_t item_bytes);
/* Accepts NULL. */
void memory_free(const allocator *from, void *memory);
/* A hint that all of this memory will be used, and often. */
void memory_prefer_large_pages(void *memory, size_t size_bytes);
/* Gives the system back what the C library's heaps hold free. */
void memory_trim(void);

/* Many allocations with one lifetime. `(arena){.allocator = a}` is an empty arena. Not thread-safe. */
typedef struct arena {
    const allocator *allocator;
    struct arena_block *blocks;
    char *next;
    size_t left_bytes, held_bytes;
} arena;

/* Zeroed and aligned to 16 bytes. NULL when out of memory or the size overflows; never for a count of zero. */
void *arena_allocate(arena *from, size_t count, size_t item_bytes);
/* The same, but not zeroed. */
void *arena_reserve(arena *from, size_t count, size_t item_bytes);
void *arena_copy(arena *from, const void *bytes, size_t size_bytes);
/* A terminated copy of `length` characters. */
char *arena_string(arena *from, const char *characters, size_t length);
/* Frees everything, and leaves the arena empty and usable. */
void arena_release(arena *from);

#define ARENA_NEW(from, type, count) ((type *)arena_allocate((from), (size_t)(count), sizeof(type)))

/* A growing array in an arena: `LIST(node *) nodes = {0}; TRY_ALLOC(LIST_PUSH(arena, &nodes, n));` */
#define LIST(type)                                                                                                     \
    struct {                                                                                                           \
        type *items;                                                                                                   \
        size_t count, capacity;                                                                                        \
    }
#define LIST_PUSH(from, list, ...)                                                                                     \
    (list_reserve((from), &(list)->items, &(list)->capacity, (list)->count, sizeof *(list)->items)                     \
         ? ((list)->items[(list)->count++] = (__VA_ARGS__), true)                                                      \
         : false)
/* Gives an empty list room for `room` items, without touching it. */
#define LIST_START(from, list, room)                                                                                   \
    ((list)->items = arena_reserve((from), (list)->capacity = (room), sizeof *(list)->items))
/* Makes room for one more item. `items` is the address of the array's pointer. */
bool list_reserve(arena *from, void *items, size_t *capacity, size_t count, size_t item_bytes);
