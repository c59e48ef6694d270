#include "runtime/constants.h"

#include <inttypes.h>

#include "base/arith.h"

/* Constants up to this size share a block, which one copy can fill. */
enum { PACKED_BYTES_MAX = 512 << 10 };

/* One device allocation. */
typedef struct block {
    char *address;
    int64_t size_bytes;
    size_t users;
} block;

typedef struct constant {
    digest key;
    void *address;
    block *block; /* NULL if the memory is borrowed */
    size_t users;
} constant;

void constant_store_init(constant_store *store, device *d) {
    *store = (constant_store){.device = d, .entries = {d->allocator}, .kept = {store, {d->allocator}}};
    mutex_init(&store->making);
    mutex_init(&store->lock);
}

void constant_store_release(constant_store *store) {
    constants_release(&store->kept);
    table_release(&store->entries);
}

int64_t constant_store_bytes(constant_store *store) {
    mutex_lock(&store->lock);
    int64_t held_bytes = store->held_bytes;
    mutex_unlock(&store->lock);
    return held_bytes;
}

/* From here to `hold`, the caller has the lock. A new block has one user. */
static status block_create(constant_store *store, int64_t size_bytes, block **out) {
    device *d = store->device;
    TRY_ALLOC(*out = memory_zeroed(d->allocator, 1, sizeof **out));
    (*out)->users = 1;
    void *address = NULL;
    if (d->runs)
        TRY_IN(d->backend->allocate(d, max_i64(size_bytes, 1), &address), "constants need %" PRId64 " bytes",
               size_bytes);
    /* Later plans are made during a run, and a virtual machine can take four times as long to supply large pages. */
    if (d->host_memory && address && !store->has_kept)
        memory_prefer_large_pages(address, (size_t)size_bytes);
    (*out)->address = address;
    (*out)->size_bytes = size_bytes;
    store->held_bytes += size_bytes;
    return NULL;
}

static void block_drop(constant_store *store, block *b) {
    if (!b || --b->users)
        return;
    if (b->address)
        store->device->backend->release(store->device, b->address);
    store->held_bytes -= b->size_bytes;
    memory_free(store->device->allocator, b);
}

static void constant_drop(constant_store *store, constant *c) {
    if (--c->users)
        return;
    if (table_get(&store->entries, c->key) == c)
        table_remove(&store->entries, c->key);
    block_drop(store, c->block);
    memory_free(store->device->allocator, c);
}

static status hold(constant_set *set, constant *c) {
    if (table_get(&set->held, c->key))
        return NULL;
    TRY_ALLOC(table_put(&set->held, c->key, c));
    c->users++;
    return NULL;
}

/* Held by the set alone until it is published in the store's entries. */
static status constant_create(constant_set *set, digest key, void *address, block *in, constant **out) {
    constant *c = *out = memory_allocate(set->held.allocator, sizeof *c);
    TRY_ALLOC(c);
    *c = (constant){key, address, in};
    status failure = hold(set, c);
    if (failure)
        memory_free(set->held.allocator, c);
    else if (in)
        in->users++;
    return failure;
}

static status create_alone(constant_set *set, digest key, int64_t size_bytes, constant **out) {
    block *own = NULL;
    status failure = block_create(set->store, size_bytes, &own);
    if (!failure)
        failure = constant_create(set, key, own->address, own, out);
    block_drop(set->store, own);
    return failure;
}

typedef struct acquisition {
    constant_set *set;
    const plan *plan;
    const constant_source *source;
    constant_batch batch;
    table ordered;
    block *packed, *large;
} acquisition;

static status hold_or_order(acquisition *a, const buffer *wanted) {
    constant *found = table_get(&a->set->store->entries, wanted->key);
    if (found)
        return hold(a->set, found);
    if (table_get(&a->set->held, wanted->key) || table_get(&a->ordered, wanted->key))
        return NULL;
    const void *in_place = a->source->borrow(a->source->user, wanted);
    if (in_place)
        return constant_create(a->set, wanted->key, (void *)in_place, NULL, &found);
    TRY_ALLOC(table_put(&a->ordered, wanted->key, (void *)wanted));
    a->batch.orders[a->batch.count++] = (constant_order){wanted, .packed = wanted->size_bytes <= PACKED_BYTES_MAX};
    return NULL;
}

/* The first plan's large constants live and die together, so they share a block too. Later ones each have their own. */
static status place_orders(acquisition *a) {
    constant_store *store = a->set->store;
    int64_t totals[2] = {0}, offsets[2] = {0};
    for (const constant_order *o = a->batch.orders; o < a->batch.orders + a->batch.count; o++)
        totals[o->packed] += round_up(o->buffer->size_bytes, BUFFER_ALIGNMENT);
    if (totals[true])
        TRY(block_create(store, totals[true], &a->packed));
    if (totals[false] && !store->has_kept)
        TRY(block_create(store, totals[false], &a->large));
    a->batch.packed = a->packed ? a->packed->address : NULL;
    a->batch.packed_bytes = totals[true];
    for (constant_order *o = a->batch.orders; o < a->batch.orders + a->batch.count; o++) {
        block *in = o->packed ? a->packed : a->large;
        constant *made = NULL;
        if (in)
            TRY(constant_create(a->set, o->buffer->key, in->address ? in->address + offsets[o->packed] : NULL, in,
                                &made));
        else
            TRY(create_alone(a->set, o->buffer->key, o->buffer->size_bytes, &made));
        o->address = made->address;
        offsets[o->packed] += round_up(o->buffer->size_bytes, BUFFER_ALIGNMENT);
    }
    return NULL;
}

static status reserve(acquisition *a) {
    TRY_ALLOC(a->batch.orders = memory_zeroed(a->ordered.allocator, a->plan->buffer_count, sizeof(constant_order)));
    for (size_t i = 0; i < a->plan->buffer_count; i++)
        if (a->plan->buffers[i].kind == BUFFER_CONSTANT)
            TRY(hold_or_order(a, &a->plan->buffers[i]));
    return place_orders(a);
}

static status publish(const acquisition *a, void **addresses) {
    for (size_t i = 0; i < a->plan->buffer_count; i++) {
        if (a->plan->buffers[i].kind != BUFFER_CONSTANT)
            continue;
        constant *c = table_get(&a->set->held, a->plan->buffers[i].key);
        TRY_ALLOC(table_put(&a->set->store->entries, c->key, c));
        addresses[i] = c->address;
    }
    return NULL;
}

status constants_acquire(constant_set *set, const plan *p, const constant_source *source, void **addresses) {
    constant_store *store = set->store;
    acquisition a = {set, p, source, .ordered = {set->held.allocator}};
    mutex_lock(&store->making);
    mutex_lock(&store->lock);
    status failure = reserve(&a);
    mutex_unlock(&store->lock);
    if (!failure && a.batch.count)
        failure = source->fill(source->user, &a.batch);
    mutex_lock(&store->lock);
    if (!failure)
        failure = publish(&a, addresses);
    block_drop(store, a.packed);
    block_drop(store, a.large);
    mutex_unlock(&store->lock);
    mutex_unlock(&store->making);
    table_release(&a.ordered);
    memory_free(set->held.allocator, a.batch.orders);
    return failure;
}

static status derive(constant_set *set, digest key, int64_t size_bytes, status (*fill)(void *user, void *memory),
                     void *user, constant **out) {
    *out = table_get(&set->store->entries, key);
    if (*out)
        return hold(set, *out);
    TRY(create_alone(set, key, size_bytes, out));
    status failure = (*out)->address ? fill(user, (*out)->address) : NULL;
    if (!failure && !table_put(&set->store->entries, key, *out))
        failure = status_out_of_memory();
    if (failure) {
        table_remove(&set->held, key);
        constant_drop(set->store, *out);
    }
    return failure;
}

status constants_derive(const preparation *how, digest key, int64_t size_bytes,
                        status (*fill)(void *user, void *memory), void *user, void **out) {
    constant_set *set = how->derive_user;
    constant *made = NULL;
    mutex_lock(&set->store->lock);
    /* Apart from the keys of buffers, of which this may be one. */
    status failure = derive(set, digest_add(key, size_bytes), size_bytes, fill, user, &made);
    *out = failure ? NULL : made->address;
    mutex_unlock(&set->store->lock);
    return failure;
}

int64_t constants_own_bytes(const constant_set *set) {
    int64_t size_bytes = 0;
    mutex_lock(&set->store->lock);
    for (size_t i = 0; i < set->held.capacity; i++) {
        const constant *c = set->held.slots[i].value;
        if (c && c->users == 1 && c->block)
            size_bytes += c->block->size_bytes / (int64_t)c->block->users;
    }
    mutex_unlock(&set->store->lock);
    return size_bytes;
}

static status keep(const constant_set *set, bool only_first) {
    constant_store *store = set->store;
    status failure = NULL;
    mutex_lock(&store->lock);
    for (size_t i = 0; !(only_first && store->has_kept) && !failure && i < set->held.capacity; i++)
        if (set->held.slots[i].value)
            failure = hold(&store->kept, set->held.slots[i].value);
    store->has_kept = store->has_kept || (!failure && set->held.count);
    mutex_unlock(&store->lock);
    return failure;
}

status constants_keep_first(const constant_set *set) {
    return keep(set, true);
}

status constants_keep(const constant_set *set) {
    return keep(set, false);
}

void constants_release(constant_set *set) {
    if (set->held.count) {
        mutex_lock(&set->store->lock);
        for (size_t i = 0; i < set->held.capacity; i++)
            if (set->held.slots[i].value)
                constant_drop(set->store, set->held.slots[i].value);
        mutex_unlock(&set->store->lock);
    }
    table_release(&set->held);
}
