/* `ingot build -i SAMPLES`: calibrates an 8-bit precision, or meets --max-error, or both. */
#include "commands/build.h"
#include "commands/samples.h"
#include "options.h"
#include "terminal/console.h"

/* Files become inputs by an engine's types and layouts, which an untuned and silent one has too. */
static status read_samples(const arguments *given, const char *source, sample_list *out) {
    ingot_options *options = NULL;
    ingot_engine *engine = NULL;
    TRY(options_from_arguments(given, &options));
    ingot_options_set_log(options, NULL, NULL);
    status failure = options_set(options, "level", "0");
    failure = failure ? failure : ingot_engine_build(source, options, &engine);
    failure = failure ? failure : samples_gather(given, engine, out);
    ingot_engine_destroy(engine);
    ingot_options_destroy(options);
    return failure;
}

static status build(const arguments *given, ingot_options *options, const char *source, ingot_engine **out) {
    double max_error = 0;
    sample_list samples = {0};
    TRY(argument_number(given, "max-error", 1e-30, 1e30, &max_error));
    TRY(read_samples(given, source, &samples));
    if (max_error > 0)
        return ingot_engine_build_within_error(NULL, 0, source, options, samples.items, samples.count, max_error, out);
    TRY(ingot_options_calibrate(options, NULL, 0, source, samples.items, samples.count, NULL));
    return ingot_engine_build(source, options, out);
}

status build_on_samples(const arguments *given, ingot_options *options, const char *source, ingot_engine **out) {
    status failure = build(given, options, source, out);
    console_progress_end();
    return failure;
}
