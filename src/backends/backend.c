#include "backends/backend.h"

#include <stdio.h>
#include <stdlib.h>

void candidates_add(candidates *to, const char *format, ...) {
    if (to->count >= to->limit || to->count >= CANDIDATE_MAX)
        return;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(to->configs[to->count], CONFIG_MAX, format, arguments);
    va_end(arguments);
    for (int i = 0; i < to->count; i++)
        if (!strcmp(to->configs[i], to->configs[to->count]))
            return;
    /* A config that was cut short would describe some other choice. */
    to->count += length >= 0 && length < CONFIG_MAX;
}

const char *config_find(const char *config, const char *key) {
    size_t length = strlen(key);
    for (const char *at = config; at && (at = strstr(at, key)); at += length)
        if ((at == config || at[-1] == ' ') && strchr("= ", at[length]))
            return at + length + (at[length] == '=');
    return NULL;
}

int config_number(const char *config, const char *key, int most, int otherwise) {
    const char *value = config_find(config, key);
    long number = value ? strtol(value, NULL, 10) : -1;
    return number >= 0 && number <= most ? (int)number : otherwise;
}
