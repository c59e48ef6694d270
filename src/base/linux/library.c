#include "base/library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void *library_find_loaded(const char *name) {
    return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
}

void *library_open(const char *name) {
    return dlopen(name, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
}

const char *library_failure(void) {
    const char *why = dlerror();
    return why ? why : "no reason was given";
}

_Bool library_bind(void *library, const char *symbol, void *function) {
    void *address = dlsym(library, symbol);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static int evict_segments(struct dl_phdr_info *object, size_t size_bytes, void *user) {
    (void)size_bytes;
    const struct link_map *wanted = user;
    const uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    if (object->dlpi_addr != wanted->l_addr || strcmp(object->dlpi_name, wanted->l_name) != 0)
        return 0;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        const uintptr_t start = object->dlpi_addr + segment->p_vaddr, first = start + -start % page_bytes;
        const uintptr_t end = (start + segment->p_filesz) / page_bytes * page_bytes;
        if (segment->p_type == PT_LOAD && !(segment->p_flags & PF_W) && first < end)
            madvise((void *)first, end - first, MADV_DONTNEED);
    }
    return 1;
}

void library_evict(void *library) {
    struct link_map *map = NULL;
    if (dlinfo(library, RTLD_DI_LINKMAP, (void *)&map))
        return;
    /* Pages that the loader has written to differ from the file. */
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_TEXTREL || (entry->d_tag == DT_FLAGS && entry->d_un.d_val & DF_TEXTREL))
            return;
    dl_iterate_phdr(evict_segments, map);
}

_Bool library_own_folder(char *folder, int size_bytes) {
    static const char marker;
    Dl_info found;
    const char *slash = dladdr(&marker, &found) && found.dli_fname ? strrchr(found.dli_fname, '/') : NULL;
    return slash &&
           snprintf(folder, (size_t)size_bytes, "%.*s", (int)(slash - found.dli_fname), found.dli_fname) < size_bytes;
}

void library_open_companions(void *library, const char *pattern) {
    (void)library;
    (void)pattern;
}
