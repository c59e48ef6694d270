#include "backends/cuda/driver/nvrtc.h"

#include <stdlib.h>
#include <string.h>

#include "gpu.h"

NVRTC_FUNCTIONS(MOCK_DECLARE)

enum { OUT_OF_MEMORY = 1, COMPILATION_ERROR = 6 };
static const char code[] = "code", complaint[] = "a planted fault";

int nvrtcVersion(int *major, int *minor) {
    *major = 13;
    *minor = 0;
    return 0;
}

int nvrtcGetNumSupportedArchs(int *count) {
    *count = 1;
    return 0;
}

int nvrtcGetSupportedArchs(int *architectures) {
    *architectures = 90;
    return 0;
}

int nvrtcCreateProgram(void **program, const char *source, const char *name, int count, const char *const *texts,
                       const char *const *names) {
    MAY_FAIL(OUT_OF_MEMORY);
    gpu.open++;
    *program = strdup(source);
    return 0;
}

int nvrtcDestroyProgram(void **program) {
    gpu.open--;
    free(*program);
    return 0;
}

int nvrtcCompileProgram(void *program, int count, const char *const *flags) {
    MAY_FAIL(COMPILATION_ERROR);
    if (gpu.refused_kernel && strstr(program, gpu.refused_kernel))
        return COMPILATION_ERROR;
    gpu.compilations++;
    return 0;
}

int nvrtcGetProgramLogSize(void *program, size_t *size_bytes) {
    *size_bytes = sizeof complaint;
    return 0;
}

int nvrtcGetProgramLog(void *program, char *to) {
    memcpy(to, complaint, sizeof complaint);
    return 0;
}

int nvrtcGetCUBINSize(void *program, size_t *size_bytes) {
    MAY_FAIL(OUT_OF_MEMORY);
    *size_bytes = sizeof code;
    return 0;
}

int nvrtcGetCUBIN(void *program, char *to) {
    MAY_FAIL(OUT_OF_MEMORY);
    memcpy(to, code, sizeof code);
    return 0;
}
