/* Finds NVIDIA's libraries at run time, and binds their functions. */
#pragma once

#include "base/status.h"
#include "base/system.h"

typedef struct vendor_symbol {
    const char *name;
    size_t offset; /* of the function pointer in the caller's table */
} vendor_symbol;

typedef struct vendor_library {
    const char *title;
    const char *remedies[2];   /* with CUDA 13, and with CUDA 12 if that differs */
    const char *file_names[3]; /* newest first; NULL ends them */
    const char *wheel;         /* its folder under site-packages/nvidia, where that is not cu13 */
    const vendor_symbol *symbols;
    size_t symbol_count;
    bool first_needs_cuda_13;    /* of the file names */
    int (*release)(void *found); /* if given, every copy is opened, and the one of the highest release is taken */
    const char *companions;      /* on Windows, a pattern for the libraries beside it that it opens by name */
} vendor_library;

/* Prefers a copy that the process has loaded, then a pip wheel installed beside Ingot, then the system's.
 * `driver_major` is the CUDA release that the driver supports, such as 12, or 0 to take any. */
MUST_USE status vendor_load(const vendor_library *library, int driver_major, void *functions);
/* What to install. CUDA 12's wheels suit an older driver, and do not overwrite those of a PyTorch for CUDA 12. */
const char *vendor_remedy(const vendor_library *library, int driver_major);
/* Loads a library that another opens by name, so that it is found in a wheel too. */
void vendor_preload(const char *file_name, const char *wheel);
/* 10000 * major + 100 * minor + patch, from a library's GetProperty function. */
size_t vendor_version(int (*property)(int, int *));
