#include "base/memory.h"

#include <malloc.h>

#include "base/status.h"

static void *system_allocate(UNUSED void *self, size_t size_bytes) {
    return _aligned_malloc(size_bytes ? size_bytes : 1, MEMORY_ALIGNMENT);
}

static void system_release(UNUSED void *self, void *memory) {
    _aligned_free(memory);
}

const allocator system_allocator = {system_allocate, system_release, NULL};

/* Large pages take a privilege that users do not have. */
void memory_prefer_large_pages(UNUSED void *memory, UNUSED size_t size_bytes) {}

void memory_trim(void) {
    _heapmin();
}
