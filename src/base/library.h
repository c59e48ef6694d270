/* Shared libraries, loaded on first use. They are never unloaded: vendor libraries do not survive it. */
#pragma once

/* A library that the process has already loaded under this name, or NULL. */
void *library_find_loaded(const char *name);
/* By path, or by name from the system's folders. NULL if it is missing or does not load. */
void *library_open(const char *name);
/* Why this thread's last library_open failed. */
const char *library_failure(void);
/* Stores the address in the function pointer at `function`; returns whether there is one. */
_Bool library_bind(void *library, const char *symbol, void *function);
/* Writes the folder of the library or program that holds this code. False if it is unknown or does not fit. */
_Bool library_own_folder(char *folder, int size_bytes);
/* Windows only: loads the files beside `library` that fit the pattern. A library that later asks for one of them by its
 * name would not look in its own folder. */
void library_open_companions(void *library, const char *pattern);
