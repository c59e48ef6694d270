/* The constants of all of an engine's plans: each is in device memory once, for as long as a plan uses it. */
#pragma once

#include "backends/backend.h"
#include "base/thread.h"

typedef struct constant_store constant_store;

/* The constants that one plan holds. `(constant_set){store, {allocator}}` is empty. */
typedef struct constant_set {
    constant_store *store;
    table held;
} constant_set;

struct constant_store {
    device *device;
    mutex making; /* held while constants are made, so that none is made twice; taken before `lock` */
    mutex lock;
    table entries;
    int64_t held_bytes;
    /* The first plan's constants stay: they are the weights, which every later shape needs too. */
    constant_set kept;
    bool has_kept;
};

/* A constant buffer that the store lacks. */
typedef struct constant_order {
    const buffer *buffer;
    void *address; /* NULL on a device that cannot run */
    bool packed;   /* lies in the batch's block of small constants */
} constant_order;

typedef struct constant_batch {
    size_t count;
    constant_order *orders;
    char *packed;
    int64_t packed_bytes;
} constant_batch;

/* Where constants come from. */
typedef struct constant_source {
    /* An address at which the device can read the buffer as it is, for the engine's life; else NULL. */
    const void *(*borrow)(void *user, const buffer *wanted);
    /* Fills every order, and waits until that is done. */
    status (*fill)(void *user, const constant_batch *batch);
    void *user;
} constant_source;

void constant_store_init(constant_store *store, device *d);
/* Accepts a zeroed one. */
void constant_store_release(constant_store *store);
int64_t constant_store_bytes(constant_store *store);

/* Holds each constant buffer of the plan, making those that the store lacks, and fills in their addresses. */
MUST_USE status constants_acquire(constant_set *set, const plan *p, const constant_source *source, void **addresses);
/* A preparation's `derive`, for one whose `derive_user` is a constant_set. */
MUST_USE status constants_derive(const preparation *how, digest key, int64_t size_bytes,
                                 status (*fill)(void *user, void *memory), void *user, void **out);
/* The size of the set's constants that nothing else holds. */
int64_t constants_own_bytes(const constant_set *set);
/* Makes these the kept constants, unless there are some already. */
MUST_USE status constants_keep_first(const constant_set *set);
/* Adds these to the kept constants. */
MUST_USE status constants_keep(const constant_set *set);
/* No enqueued work may still use them. */
void constants_release(constant_set *set);
