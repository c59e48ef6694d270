// The arguments of parcel.cu. C and CUDA both read this file.
#pragma once

enum { PARCEL_SOURCES = 32, PARCEL_THREADS = 256, PARCEL_THREAD_BYTES = 16 };

typedef struct parcel_arguments {
    char *to;
    const char *sources[PARCEL_SOURCES];
    int starts_bytes[PARCEL_SOURCES], sizes_bytes[PARCEL_SOURCES];
    int count;
} parcel_arguments;
