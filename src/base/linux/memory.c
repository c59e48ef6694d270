#include "base/memory.h"

#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

static void *system_allocate(void *self, size_t size_bytes) {
    (void)self;
    void *memory = NULL;
    return posix_memalign(&memory, MEMORY_ALIGNMENT, size_bytes ? size_bytes : 1) ? NULL : memory;
}

static void system_release(void *self, void *memory) {
    (void)self;
    free(memory);
}

const allocator system_allocator = {system_allocate, system_release, NULL};

void memory_prefer_large_pages(void *memory, size_t size_bytes) {
    const size_t page_bytes = (size_t)2 << 20, skipped = -(uintptr_t)memory % page_bytes;
    if (size_bytes >= skipped + page_bytes)
        madvise((char *)memory + skipped, (size_bytes - skipped) / page_bytes * page_bytes, MADV_HUGEPAGE);
}

void memory_trim(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
