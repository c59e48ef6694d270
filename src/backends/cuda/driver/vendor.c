#include "backends/cuda/driver/vendor.h"

#include <stdio.h>

#include "base/library.h"

static void *open_in_wheel(const char *file_name, const char *wheel) {
    /* Ingot lies one or two folders below site-packages. */
    static const char *const levels[] = {"..", "../.."};
    char own[2048], own_wheel[64], path[sizeof own + 256];
    if (!wheel || !library_own_folder(own, sizeof own))
        return NULL;
    snprintf(own_wheel, sizeof own_wheel, "nvidia/%s/" PER_SYSTEM("lib", "bin"), wheel);
    /* PyTorch for Windows holds its own copies, and does not depend on NVIDIA's wheels. */
    const char *const folders[] = {PER_SYSTEM("nvidia/cu13/lib", "nvidia/cu13/bin/x86_64"), own_wheel,
                                   PER_SYSTEM(NULL, "torch/lib"), NULL};
    for (size_t level = 0; level < COUNT_OF(levels); level++)
        for (const char *const *folder = folders; *folder; folder++) {
            snprintf(path, sizeof path, "%s/%s/%s/%s", own, levels[level], *folder, file_name);
            void *found = library_open(path);
            if (found)
                return found;
        }
    return NULL;
}

static void *find_first(const char *const *file_names, const char *wheel) {
    void *found = NULL;
    for (const char *const *name = file_names; *name && !found; name++)
        found = library_find_loaded(*name);
    for (const char *const *name = file_names; *name && !found; name++)
        found = open_in_wheel(*name, wheel);
    for (const char *const *name = file_names; *name && !found; name++)
        found = library_open(*name);
    return found;
}

/* The system's copy is opened first, since its name would afterwards give the wheel's. */
static void *find_newest(const vendor_library *library, const char *const *file_names) {
    void *newest = NULL;
    for (const char *const *name = file_names; *name; name++)
        for (int in_wheel = 0; in_wheel <= 1; in_wheel++) {
            void *found = in_wheel ? open_in_wheel(*name, library->wheel) : library_open(*name);
            if (found && (!newest || library->release(found) > library->release(newest)))
                newest = found;
        }
    return newest;
}

const char *vendor_remedy(const vendor_library *library, int driver_major) {
    static const char runtime_12[] = PER_SYSTEM("libcudart.so.12", "cudart64_12.dll");
    bool wants_12 = library->remedies[1] && (driver_major == 12 || library_find_loaded(runtime_12) ||
                                             open_in_wheel(runtime_12, "cuda_runtime"));
    return library->remedies[wants_12];
}

status vendor_load(const vendor_library *library, int driver_major, void *functions) {
    bool skips_first = library->first_needs_cuda_13 && driver_major == 12;
    const char *const *names = library->file_names + skips_first;
    void *found = library->release ? find_newest(library, names) : find_first(names, library->wheel);
    if (!found)
        return status_make(INGOT_DEVICE_ERROR, "%s (%s) was not found%s; %s", library->title, names[0],
                           skips_first ? ", and this driver cannot run CUDA 13's" : "",
                           vendor_remedy(library, driver_major));
    if (library->companions)
        library_open_companions(found, library->companions);
    for (size_t i = 0; i < library->symbol_count; i++)
        if (!library_bind(found, library->symbols[i].name, (char *)functions + library->symbols[i].offset))
            return status_make(INGOT_DEVICE_ERROR, "%s is too old: it has no %s; %s", library->title,
                               library->symbols[i].name, vendor_remedy(library, driver_major));
    return NULL;
}

void vendor_preload(const char *file_name, const char *wheel) {
    find_first((const char *const[]){file_name, NULL}, wheel);
}

size_t vendor_version(int (*property)(int, int *)) {
    size_t version = 0;
    for (int which = 0; which < 3; which++) {
        int value = 0;
        property(which, &value);
        version = 100 * version + (size_t)value;
    }
    return version;
}
