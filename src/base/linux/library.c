#include "base/library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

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
