#include "base/text.h"

#include <stdio.h>
#include <string.h>

enum { GROWTH_MIN_BYTES = 2048 };

static bool reserve(text *to, size_t extra_bytes) {
    if (to->failed || extra_bytes < to->capacity - to->length)
        return !to->failed;
    size_t capacity = 2 * to->length + extra_bytes + GROWTH_MIN_BYTES;
    char *larger = extra_bytes < PTRDIFF_MAX / 2 ? memory_allocate(to->allocator, capacity) : NULL;
    if (!larger) {
        to->failed = true;
        return false;
    }
    memcpy(larger, text_string(to), to->length + 1);
    memory_free(to->allocator, to->characters);
    to->characters = larger;
    to->capacity = capacity;
    return true;
}

void text_append(text *to, const void *bytes, size_t size_bytes) {
    if (!size_bytes || !reserve(to, size_bytes))
        return;
    memcpy(to->characters + to->length, bytes, size_bytes);
    to->length += size_bytes;
    to->characters[to->length] = '\0';
}

/* Appends the characters before `stop` or the end, and returns where they end. They are few, so a loop is fastest. */
static inline const char *append_until(text *to, const char *from, char stop) {
    while (*from && *from != stop) {
        if (to->capacity - to->length < 2 && !reserve(to, 1))
            return from + strlen(from);
        char *at = to->characters + to->length, *const last = to->characters + to->capacity - 1;
        for (char c; at < last && (c = *from) && c != stop; from++)
            *at++ = c;
        *at = '\0';
        to->length = (size_t)(at - to->characters);
    }
    return from;
}

static void append_integer(text *to, int value) {
    char digits[12] = "", *const end = digits + sizeof digits - 1, *at = end;
    for (unsigned left = value < 0 ? -(unsigned)value : (unsigned)value; left || at == end; left /= 10)
        *--at = (char)('0' + left % 10);
    if (value < 0)
        *--at = '-';
    append_until(to, at, '\0');
}

static void print_by_library(text *to, const char *format, va_list arguments) {
    for (size_t wanted = 128; reserve(to, wanted);) {
        va_list copy;
        va_copy(copy, arguments);
        int length = vsnprintf(to->characters + to->length, to->capacity - to->length, format, copy);
        va_end(copy);
        wanted = length < 0 ? 0 : (size_t)length;
        if (wanted < to->capacity - to->length) {
            to->length += wanted;
            return;
        }
        to->characters[to->length] = '\0';
    }
}

/* A new shape prints every kernel's source, in small pieces, so %d, %s and %% do without the library. It takes over at
 * the first other conversion. */
void text_print(text *to, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    for (;; format += 2) {
        format = append_until(to, format, '%');
        if (!*format || (format[1] != 'd' && format[1] != 's' && format[1] != '%'))
            break;
        if (format[1] == 'd')
            append_integer(to, va_arg(arguments, int));
        else
            append_until(to, format[1] == 's' ? va_arg(arguments, const char *) : "%", '\0');
    }
    if (*format)
        print_by_library(to, format, arguments);
    va_end(arguments);
}

/* The length of the well-formed multi-byte sequence at `at`, or 0. */
static size_t utf8_length(const unsigned char *at) {
    size_t length = at[0] < 0xc2 || at[0] > 0xf4 ? 0 : at[0] < 0xe0 ? 2 : at[0] < 0xf0 ? 3 : 4;
    unsigned low = at[0] == 0xe0 ? 0xa0 : at[0] == 0xf0 ? 0x90 : 0x80;
    unsigned high = at[0] == 0xed ? 0x9f : at[0] == 0xf4 ? 0x8f : 0xbf;
    for (size_t i = 1; i < length; i++, low = 0x80, high = 0xbf)
        if (at[i] < low || at[i] > high)
            return 0;
    return length;
}

void text_json_string(text *to, const char *string) {
    text_append(to, "\"", 1);
    for (const unsigned char *at = (const unsigned char *)string; *at;) {
        size_t length = *at < 0x80 ? 1 : utf8_length(at);
        if (!length)
            text_print(to, "\\ufffd");
        else if (*at < 0x20 || *at == 0x7f || strchr("\"\\<>&", *at))
            text_print(to, "\\u%04x", *at);
        else
            text_append(to, at, length);
        at += length ? length : 1;
    }
    text_append(to, "\"", 1);
}

const char *text_string(const text *from) {
    return from->characters ? from->characters : "";
}

status text_status(const text *from) {
    return from->failed ? status_out_of_memory() : NULL;
}

void text_release(text *from) {
    memory_free(from->allocator, from->characters);
    *from = (text){.allocator = from->allocator};
}
