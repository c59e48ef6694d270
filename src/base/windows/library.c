#include "base/library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/path.h"
#include "base/windows/win32.h"

enum { LIBRARY_PATH_MAX = 2048 };

void *library_find_loaded(const char *name) {
    wchar_t *wide = wide_from_utf8(name);
    HMODULE found = NULL;
    if (wide)
        GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN, wide, &found);
    free(wide);
    return found;
}

/* Frees the name. A library that is damaged or lacks another gives an error, and no dialog. */
static void *load(wchar_t *name, bool is_path) {
    DWORD before;
    if (!name)
        return NULL;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &before);
    HMODULE found = is_path ? LoadLibraryExW(wide_path_unprefixed(name), NULL, LOAD_WITH_ALTERED_SEARCH_PATH)
                            : LoadLibraryExW(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    DWORD cause = GetLastError();
    SetThreadErrorMode(before, NULL);
    free(name);
    SetLastError(cause);
    return found;
}

static void *open_in(const char *folder, size_t length, const char *name) {
    char path[LIBRARY_PATH_MAX];
    bool fits = snprintf(path, sizeof path, "%.*s\\%s", (int)length, folder, name) < (int)sizeof path;
    return fits && length ? load(wide_path(path), true) : NULL;
}

/* Windows' usual search would try the current folder too, where a downloaded model may have come with a DLL. */
void *library_open(const char *name) {
    if (path_name(name) != name)
        return load(wide_path(name), true);
    void *found = load(wide_from_utf8(name), false);
    for (const char *at = environment_get("PATH"); !found && at && *at; at += strspn(at, ";")) {
        size_t length = strcspn(at, ";");
        found = path_root_length(at) ? open_in(at, length, name) : NULL;
        at += length;
    }
    return found;
}

const char *library_failure(void) {
    static _Thread_local error_text why;
    if (GetLastError() == ERROR_BAD_EXE_FORMAT) /* Its message has a gap for the name. */
        return "it is not a DLL for 64-bit Windows";
    if (GetLastError() == ERROR_MOD_NOT_FOUND)
        return "it, or a DLL that it needs, was not found";
    why = win32_error();
    return why.text;
}

_Bool library_bind(void *library, const char *symbol, void *function) {
    FARPROC address = GetProcAddress(library, symbol);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static bool folder_of(HMODULE library, char *folder, int size_bytes) {
    wchar_t wide[LIBRARY_PATH_MAX];
    DWORD count = GetModuleFileNameW(library, wide, COUNT_OF(wide));
    wchar_t *end = count && count < COUNT_OF(wide) ? wcsrchr(wide, L'\\') : NULL;
    if (end)
        *end = 0;
    return end && WideCharToMultiByte(CP_UTF8, 0, wide_path_unprefixed(wide), -1, folder, size_bytes, NULL, NULL);
}

_Bool library_own_folder(char *folder, int size_bytes) {
    static const wchar_t marker;
    HMODULE own;
    DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    return GetModuleHandleExW(flags, &marker, &own) && folder_of(own, folder, size_bytes);
}

typedef struct companions {
    const char *pattern;
    char folder[LIBRARY_PATH_MAX];
} companions;

static status open_companion(void *user, const folder_entry *entry) {
    const companions *wanted = user;
    if (path_matches(wanted->pattern, entry->name) && !library_find_loaded(entry->name))
        open_in(wanted->folder, strlen(wanted->folder), entry->name);
    return NULL;
}

void library_open_companions(void *library, const char *pattern) {
    companions wanted = {pattern};
    if (folder_of(library, wanted.folder, sizeof wanted.folder))
        ingot_status_destroy(folder_visit(wanted.folder, open_companion, &wanted));
}
