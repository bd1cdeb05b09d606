// The queries of one segment that read one KV head are numbered row by row, and cut into bundles.
// A task is one bundle. Where that gives too few tasks (one token, deep in a context), a task is
// one span of one bundle instead, and the spans are merged afterwards in the same order.
// Where even that leaves cores idle, the bundles are made smaller.
// With a window, the spans start where it does, and the sinks count as one more span after them.
#include <math.h>

#include "pass.h"

enum { TASKS_PER_THREAD = 4, STORED_ROWS = 32 };

typedef struct {
    const pass_t *pass;
    int group;                      // query heads for each KV head
    int first_bundle[MAX_ROWS + 1]; // of each segment
    int spans, widest;              // the most that any bundle has, of spans and of queries
    int bundle_queries;             // at most
    bool stores; // each KV head of a segment has one bundle, which stores its keys and values too
} attention_job_t;

typedef struct {
    kv_head_t kv;
    int kv_head, first_row, rows;
    int first, count; // queries
    int first_span, spans;
} bundle_t;

static kv_head_t kv_head_of(const attention_t *step, const segment_t *segment, int head) {
    return (kv_head_t){segment->pages + step->page_kind,
                       step->page_offset + head * step->head_bytes, step->head_dim, step->bytes};
}

static void rotate(const pass_t *pass, buffer_t turns, int row, const float *x, float scale,
                   float *out) {
    const attention_t *step = &pass->step->attention;
    pass->kernels->rotate(x, row_of(pass, turns, row), turns.width / 2, step->halves,
                          step->head_dim, scale, out);
}

// The earliest position, sinks aside, that a query sees.
static int first_seen(const attention_t *step, int position) {
    return step->window ? MAX(step->sinks, position - step->window + 1) : 0;
}

static float scale_at(const attention_t *step, int position) {
    if (!step->temperature) return step->scale;
    if (step->sinks) position = MIN(position - step->sinks, step->window - 1) + step->sinks;
    return step->scale * (1 + step->temperature * logf(1 + position / step->period));
}

static int spans_between(const attention_t *step, int first_query, int last_query) {
    return last_query / SPAN_TOKENS - first_seen(step, first_query) / SPAN_TOKENS + 1 +
           (step->sinks > 0);
}

static void store_head(const pass_t *pass, int row, int head, scratch_t *scratch) {
    const attention_t *step = &pass->step->attention;
    const int channel = head * step->head_dim;
    kv_head_t kv = kv_head_of(step, segment_of(pass, row), head);
    float *key = scratch->queries.queries[0];
    rotate(pass, step->turns, row, row_of(pass, step->k, row) + channel, 1, key);
    pass->kernels->store_kv(&kv, position_of(pass, row), key, row_of(pass, step->v, row) + channel);
}

// One head's rows lie too far apart for the CPU to foresee them.
static void fetch_head(const attention_t *step, const float *head) {
    for (int i = 0; i < step->head_dim; i += CACHE_LINE / sizeof *head)
        __builtin_prefetch(head + i);
}

// A channel's keys lie side by side in a page, so a task takes many rows of one head.
static void store_rows(const void *argument, int task, int thread) {
    const pass_t *pass = argument;
    const int parts = CEIL_DIV(pass->rows, STORED_ROWS), first = task % parts * STORED_ROWS;
    const attention_t *step = &pass->step->attention;
    const int head = task / parts, end = MIN(first + STORED_ROWS, pass->rows);
    for (int row = first; row < end; row++) {
        fetch_head(step, row_of(pass, step->k, row) + head * step->head_dim);
        fetch_head(step, row_of(pass, step->v, row) + head * step->head_dim);
    }
    for (int row = first; row < end; row++)
        store_head(pass, row, head, &pass->plan->scratch[thread]);
}

static bundle_t bundle_at(const attention_job_t *job, int index) {
    int s = 0;
    while (index >= job->first_bundle[s + 1]) s++;
    index -= job->first_bundle[s];
    const segment_t *segment = &job->pass->segments[s];
    int queries = segment->rows * job->group, per_head = CEIL_DIV(queries, job->bundle_queries);
    bundle_t bundle = {.kv_head = index / per_head,
                       .first_row = job->pass->first_row[s],
                       .rows = segment->rows,
                       .first = index % per_head * job->bundle_queries};
    bundle.kv = kv_head_of(&job->pass->step->attention, segment, bundle.kv_head);
    bundle.count = MIN(job->bundle_queries, queries - bundle.first);
    const attention_t *step = &job->pass->step->attention;
    const int earliest = segment->position + bundle.first / job->group;
    bundle.first_span = first_seen(step, earliest) / SPAN_TOKENS;
    bundle.spans = spans_between(
        step, earliest, segment->position + (bundle.first + bundle.count - 1) / job->group);
    return bundle;
}

static int row_of_query(const attention_job_t *job, const bundle_t *bundle, int query) {
    return bundle->first_row + (bundle->first + query) / job->group;
}

static int head_number(const attention_job_t *job, const bundle_t *bundle, int query) {
    return bundle->kv_head * job->group + (bundle->first + query) % job->group;
}

static float *head_of_query(const attention_job_t *job, const bundle_t *bundle, int query,
                            buffer_t buffer) {
    const int head = head_number(job, bundle, query);
    return row_of(job->pass, buffer, row_of_query(job, bundle, query)) + head * bundle->kv.head_dim;
}

// `loaded` says that `queries` has been through an earlier span of this bundle.
static void attend(const attention_job_t *job, const bundle_t *bundle, int span, bool loaded,
                   queries_t *queries, partial_t *out) {
    const pass_t *pass = job->pass;
    const attention_t *step = &pass->step->attention;
    const bool sinks = step->sinks && span == bundle->spans - 1;
    queries->count = bundle->count;
    for (int q = 0; !loaded && q < bundle->count; q++)
        fetch_head(step, head_of_query(job, bundle, q, step->q));
    for (int q = 0; (sinks || !loaded) && q < bundle->count; q++) {
        const int row = row_of_query(job, bundle, q), position = position_of(pass, row);
        queries->first[q] = sinks ? 0 : first_seen(step, position);
        queries->visible[q] = sinks ? MIN(position + 1, step->sinks) : position + 1;
        rotate(pass, sinks ? step->sink_turns : step->turns, row,
               head_of_query(job, bundle, q, step->q), scale_at(step, position),
               queries->queries[q]);
    }
    pass->kernels->attend(&bundle->kv, sinks ? 0 : bundle->first_span + span, queries, out);
}

static void merge_span(const attention_job_t *job, const bundle_t *bundle, partial_t *total,
                       const partial_t *next) {
    for (int q = 0; q < bundle->count; q++)
        job->pass->kernels->merge(total + q, next + q, bundle->kv.head_dim);
}

static void write_results(const attention_job_t *job, const bundle_t *bundle,
                          const partial_t *total) {
    const float *sink_logits = floats_at(job->pass, job->pass->step->attention.sink_logits);
    for (int q = 0; q < bundle->count; q++) {
        float *out = head_of_query(job, bundle, q, job->pass->step->attention.out);
        float weight = total[q].weight;
        if (sink_logits) weight += expf(sink_logits[head_number(job, bundle, q)] - total[q].top);
        const float inverse = 1 / weight;
        for (int i = 0; i < bundle->kv.head_dim; i++) out[i] = total[q].values[i] * inverse;
    }
}

static void attend_bundle(const void *argument, int task, int thread) {
    const attention_job_t *job = argument;
    scratch_t *scratch = &job->pass->plan->scratch[thread];
    bundle_t bundle = bundle_at(job, task);
    for (int i = 0; job->stores && i < bundle.rows; i++)
        store_head(job->pass, bundle.first_row + i, bundle.kv_head, scratch);
    const attention_t *step = &job->pass->step->attention;
    for (int q = 0; q < bundle.count; q++)
        fetch_head(step, head_of_query(job, &bundle, q, step->out));
    for (int span = 0; span < bundle.spans; span++) {
        attend(job, &bundle, span, span > 0, &scratch->queries,
               span ? scratch->next : scratch->total);
        if (span) merge_span(job, &bundle, scratch->total, scratch->next);
    }
    write_results(job, &bundle, scratch->total);
}

// [bundles][spans][widest]
static partial_t *partials_of(const attention_job_t *job, int bundle, int span) {
    partial_t *all = (partial_t *)floats_at(job->pass, job->pass->step->attention.partials);
    return all + (bundle * job->spans + span) * job->widest;
}

static void attend_span(const void *argument, int task, int thread) {
    const attention_job_t *job = argument;
    scratch_t *scratch = &job->pass->plan->scratch[thread];
    int index = task / job->spans, span = task % job->spans;
    bundle_t bundle = bundle_at(job, index);
    if (span >= bundle.spans) return;
    for (int row = bundle.first_row; job->stores && row < bundle.first_row + bundle.rows; row++)
        if (position_of(job->pass, row) / SPAN_TOKENS == bundle.first_span + span)
            store_head(job->pass, row, bundle.kv_head, scratch);
    attend(job, &bundle, span, false, &scratch->queries, partials_of(job, index, span));
}

static void merge_bundle(const void *argument, int task, int thread) {
    (void)thread;
    const attention_job_t *job = argument;
    bundle_t bundle = bundle_at(job, task);
    partial_t *total = partials_of(job, task, 0);
    for (int span = 1; span < bundle.spans; span++)
        merge_span(job, &bundle, total, partials_of(job, task, span));
    write_results(job, &bundle, total);
}

static int cut_into_bundles(attention_job_t *job, int bundle_queries) {
    const pass_t *pass = job->pass;
    const attention_t *step = &pass->step->attention;
    job->bundle_queries = bundle_queries;
    job->widest = 0;
    for (int s = 0; s < pass->segment_count; s++) {
        const segment_t *segment = &pass->segments[s];
        int queries = segment->rows * job->group;
        job->first_bundle[s + 1] =
            job->first_bundle[s] + step->kv_heads * CEIL_DIV(queries, bundle_queries);
        job->spans = MAX(job->spans, spans_between(step, segment->position,
                                                   segment->position + segment->rows - 1));
        job->widest = MAX(job->widest, MIN(queries, bundle_queries));
    }
    return job->first_bundle[pass->segment_count];
}

void run_attention(const pass_t *pass) {
    const attention_t *step = &pass->step->attention;
    const int cores = pass->plan->cores;
    attention_job_t job = {.pass = pass, .group = step->heads / step->kv_heads};
    int bundles = cut_into_bundles(&job, SPAN_QUERIES);
    while (2 * bundles * job.spans <= cores && job.widest > 1)
        bundles = cut_into_bundles(&job, CEIL_DIV(job.widest, 2));
    bool by_span = cores > 1 && job.spans > 1 && bundles < TASKS_PER_THREAD * cores &&
                   (int64_t)bundles * job.spans * job.widest <= MAX_PARTIALS;
    // The sinks' task would read what that of the first span stores.
    job.stores = step->k.offset && bundles == pass->segment_count * step->kv_heads &&
                 !(by_span && step->sinks);
    if (step->k.offset && !job.stores)
        run_job(pass, store_rows, pass, step->kv_heads * CEIL_DIV(pass->rows, STORED_ROWS));
    if (by_span) {
        run_job(pass, attend_span, &job, bundles * job.spans);
        run_job(pass, merge_bundle, &job, bundles);
    } else {
        run_job(pass, attend_bundle, &job, bundles);
    }
}
