#include "runtime/signature.h"

#include <inttypes.h>
#include <stdio.h>

#include "ops/lower.h"

enum { NAMES_LISTED_MAX = 16, LISTING_BYTES = 1024 };

/* For messages, which must not depend on an allocator; what does not fit is cut. */
typedef struct listing {
    char text[LISTING_BYTES];
} listing;

PRINTF_LIKE(2, 3) static void listing_print(listing *to, const char *format, ...) {
    size_t length = strlen(to->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(to->text + length, sizeof to->text - length, format, arguments);
    va_end(arguments);
}

static listing format_open_shape(const shape *of) {
    listing out = {""};
    for (int axis = 0; axis < of->rank; axis++)
        if (of->dims[axis] < 0)
            listing_print(&out, "%s?", axis ? "x" : "");
        else
            listing_print(&out, "%s%" PRId64, axis ? "x" : "", of->dims[axis]);
    return of->rank ? out : (listing){"scalar"};
}

status signature_find(const signature *s, const char *name, size_t count, size_t *out) {
    /* A caller in a hurry passes the name that the engine gave it. */
    for (*out = 0; *out < count; ++*out)
        if (s->ports[*out].name == name)
            return NULL;
    for (*out = 0; name && *out < count; ++*out)
        if (!strcmp(s->ports[*out].name, name))
            return NULL;
    listing names = {""};
    for (size_t i = 0; i < count && i < NAMES_LISTED_MAX; i++)
        listing_print(&names, "%s'%s'", i ? ", " : "", s->ports[i].name);
    const char *kind = count > s->input_count ? "tensor" : "input";
    return status_make(INGOT_INVALID_ARGUMENT, "there is no %s '%s'; the %ss are %s%s", kind, name ? name : "", kind,
                       count ? names.text : "none", count > NAMES_LISTED_MAX ? " and more" : "");
}

status signature_blame_shapes(const signature *s, const shape *shapes, status cause) {
    if (!cause || !s->input_count || ingot_status_code(cause) == INGOT_CANCELLED)
        return cause;
    listing all = {""};
    for (size_t i = 0; i < s->input_count && i < NAMES_LISTED_MAX; i++)
        listing_print(&all, "%s'%s' %s", i ? ", " : "", s->ports[i].name, shape_format(&shapes[i]).text);
    return status_annotate(cause, "with %s", all.text);
}

void shape_generalise(shape *known, const shape *other) {
    if (known->rank != other->rank)
        *known = (shape){-1};
    for (int axis = 0; axis < known->rank; axis++)
        if (known->dims[axis] != other->dims[axis])
            known->dims[axis] = -1;
}

bool signature_shapes_at(const signature *s, size_t range, ingot_bound bound, shape *shapes) {
    bool closed = true;
    for (size_t i = 0; i < s->input_count; i++) {
        shapes[i] = signature_range(s, range, i)->bounds[bound];
        closed = closed && shape_valid(&shapes[i]);
    }
    return closed;
}

/* The first axis that lies outside, or -1. The ranks are equal. */
static int axis_outside(const shape *min, const shape *max, const shape *of) {
    for (int axis = 0; axis < of->rank; axis++)
        if (max->dims[axis] >= 0 && (of->dims[axis] < min->dims[axis] || of->dims[axis] > max->dims[axis]))
            return axis;
    return -1;
}

static bool lies_within(const shape *min, const shape *max, const shape *of) {
    return max->rank < 0 || (max->rank == of->rank && axis_outside(min, max, of) < 0);
}

static bool range_admits(const shape_range *range, const shape *of) {
    return lies_within(&range->bounds[INGOT_MIN], &range->bounds[INGOT_MAX], of);
}

static status refuse_shape(const signature *s, size_t input, const shape *of) {
    const shape *min = &s->ranges[input].bounds[INGOT_MIN], *max = &s->ranges[input].bounds[INGOT_MAX];
    listing why = {""};
    if (s->range_count > 1) {
        listing_print(&why, "is outside each of the engine's ranges:");
        for (size_t r = 0; r < s->range_count; r++)
            listing_print(&why, "%s %s to %s", r ? "," : "",
                          format_open_shape(&signature_range(s, r, input)->bounds[INGOT_MIN]).text,
                          format_open_shape(&signature_range(s, r, input)->bounds[INGOT_MAX]).text);
    } else if (max->rank != of->rank) {
        listing_print(&why, "has %d axes, and the engine takes %d: %s", of->rank, max->rank,
                      format_open_shape(&s->ports[input].shape).text);
    } else {
        int axis = axis_outside(min, max, of);
        listing_print(&why, "has %" PRId64 " on axis %d, ", of->dims[axis], axis);
        if (min->dims[axis] == max->dims[axis])
            listing_print(&why, "where the engine takes only %" PRId64 " (%s)", max->dims[axis],
                          format_open_shape(&s->ports[input].shape).text);
        else
            listing_print(&why, "outside the engine's range %" PRId64 "..%" PRId64 "; rebuild with a %s",
                          min->dims[axis], max->dims[axis],
                          of->dims[axis] > max->dims[axis] ? "larger maximum" : "smaller minimum");
    }
    return status_make(INGOT_INVALID_ARGUMENT, "input '%s': shape %s %s", s->ports[input].name, shape_format(of).text,
                       why.text);
}

status signature_check_input(const signature *s, size_t input, const shape *of) {
    if (!shape_valid(of))
        return status_make(INGOT_INVALID_ARGUMENT, "input '%s': shape %s has a negative size, or over 2^48 elements",
                           s->ports[input].name, shape_format(of).text);
    for (size_t r = 0; r < s->range_count; r++)
        if (range_admits(signature_range(s, r, input), of))
            return NULL;
    return refuse_shape(s, input, of);
}

status signature_check_together(const signature *s, const shape *shapes) {
    for (size_t r = 0; r < s->range_count; r++) {
        size_t i = 0;
        while (i < s->input_count && range_admits(signature_range(s, r, i), &shapes[i]))
            i++;
        if (i == s->input_count)
            return NULL;
    }
    return signature_blame_shapes(
        s, shapes, status_make(INGOT_INVALID_ARGUMENT, "no one range of the engine admits all of these shapes"));
}

static status create_ports(const onnx_model *model, arena *memory, signature *s) {
    const onnx_graph *g = &model->graph;
    bool *decides = ARENA_NEW(memory, bool, s->input_count + s->output_count);
    s->ports = ARENA_NEW(memory, port, s->input_count + s->output_count);
    TRY_ALLOC(decides && s->ports);
    TRY(lower_find_shape_inputs(model, memory->allocator, decides));
    for (size_t i = 0; i < s->input_count + s->output_count; i++) {
        const onnx_value *value = i < s->input_count ? &g->inputs[i] : &g->outputs[i - s->input_count];
        s->ports[i] = (port){value->name, value->type, value->shape, decides[i]};
    }
    return NULL;
}

static bool names_input(const signature *s, const shape_option *option, size_t input) {
    return *option->name ? !strcmp(option->name, s->ports[input].name) : input == 0;
}

/* A glob covers the inputs that no option names. */
static bool shapes_input(const signature *s, const ingot_options *options, const shape_option *option, size_t input) {
    if (names_input(s, option, input))
        return true;
    for (size_t k = 0; k < options->shapes.count; k++)
        if (names_input(s, &options->shapes.items[k], input))
            return false;
    return name_matches(option->name, s->ports[input].name);
}

static status check_declared(const port *p, const shape_option *option) {
    for (int bound = INGOT_MIN; bound <= INGOT_MAX; bound++)
        if (!lies_within(&p->shape, &p->shape, &option->bounds[bound]))
            return status_make(INGOT_INVALID_ARGUMENT,
                               "input '%s': the model declares the shape %s, which does not admit %s; change the "
                               "shape, or export the model with that axis dynamic",
                               p->name, format_open_shape(&p->shape).text, shape_format(&option->bounds[bound]).text);
    return NULL;
}

/* Gives an open axis the bounds of an axis with the same name on an input that has a shape option. */
static void share_named_axis(const onnx_graph *g, const size_t *given, shape_range *ranges, size_t input, int axis) {
    const char *name = g->inputs[input].dim_names[axis];
    for (size_t other = 0; name && *name && other < g->input_count; other++)
        for (int k = 0; given[other] && k < g->inputs[other].shape.rank; k++)
            if (g->inputs[other].dim_names[k] && !strcmp(name, g->inputs[other].dim_names[k])) {
                for (int bound = INGOT_MIN; bound <= INGOT_MAX; bound++)
                    ranges[input].bounds[bound].dims[axis] = ranges[other].bounds[bound].dims[k];
                return;
            }
}

/* An input's nth shape option belongs to range n; an only one belongs to all. */
static status fill_range(const onnx_graph *g, const ingot_options *options, const size_t *given, size_t range,
                         signature *s) {
    shape_range *ranges = &s->ranges[range * s->input_count];
    for (size_t i = 0; i < s->input_count; i++) {
        if (given[i] > 1 && given[i] != s->range_count)
            return status_make(INGOT_INVALID_ARGUMENT, "input '%s' has %zu shape ranges; give it one, or all %zu",
                               s->ports[i].name, given[i], s->range_count);
        ranges[i] = (shape_range){{s->ports[i].shape, s->ports[i].shape, s->ports[i].shape}};
        for (size_t k = 0, seen = 0; k < options->shapes.count; k++)
            if (shapes_input(s, options, &options->shapes.items[k], i) && seen++ <= range)
                memcpy(ranges[i].bounds, options->shapes.items[k].bounds, sizeof ranges[i].bounds);
    }
    for (size_t i = 0; i < s->input_count; i++)
        for (int axis = 0; !given[i] && axis < s->ports[i].shape.rank; axis++)
            if (s->ports[i].shape.dims[axis] < 0)
                share_named_axis(g, given, ranges, i, axis);
    return NULL;
}

/* Adds the option to each input's count in `given`. */
static status count_option(const ingot_options *options, const shape_option *option, size_t *given, signature *s) {
    bool matched = false;
    for (size_t i = 0; i < s->input_count; i++) {
        matched |= names_input(s, option, i) || name_matches(option->name, s->ports[i].name);
        if (!shapes_input(s, options, option, i))
            continue;
        TRY(check_declared(&s->ports[i], option));
        if (++given[i] > s->range_count)
            s->range_count = given[i];
    }
    size_t none;
    return matched ? NULL : status_annotate(signature_find(s, option->name, s->input_count, &none), "shape");
}

static status create_ranges(const onnx_graph *g, const ingot_options *options, arena *memory, signature *s) {
    size_t *given = ARENA_NEW(memory, size_t, s->input_count);
    TRY_ALLOC(given);
    for (size_t k = 0; k < options->shapes.count; k++)
        TRY(count_option(options, &options->shapes.items[k], given, s));
    TRY_ALLOC(s->ranges = ARENA_NEW(memory, shape_range, s->range_count * s->input_count));
    for (size_t r = 0; r < s->range_count; r++)
        TRY(fill_range(g, options, given, r, s));
    for (size_t i = 0; i < s->input_count; i++) {
        s->ports[i].shape = s->ranges[i].bounds[INGOT_OPT];
        for (size_t r = 0; r < s->range_count; r++) {
            shape_generalise(&s->ports[i].shape, &signature_range(s, r, i)->bounds[INGOT_MIN]);
            shape_generalise(&s->ports[i].shape, &signature_range(s, r, i)->bounds[INGOT_MAX]);
        }
    }
    return NULL;
}

status signature_create(const onnx_model *model, const ingot_options *options, arena *memory, signature *out) {
    *out = (signature){model->graph.input_count, model->graph.output_count, .range_count = 1,
                       .has_ranges = options->shapes.count > 0};
    TRY(create_ports(model, memory, out));
    return create_ranges(&model->graph, options, memory, out);
}
