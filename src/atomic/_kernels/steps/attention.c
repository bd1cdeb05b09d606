// The queries of one segment that read one KV head are numbered row by row, and cut into bundles.
// A task is one bundle. Where that gives too few tasks (one token, deep in a context), a task is
// one span of one bundle instead, and the spans are merged afterwards in the same order.
#include "pass.h"

enum { TASKS_PER_THREAD = 4 };

typedef struct {
    const pass_t *pass;
    int group;                      // query heads for each KV head
    int first_bundle[MAX_ROWS + 1]; // of each segment
    int spans, widest;              // the most that any bundle has, of spans and of queries
} attention_job_t;

typedef struct {
    kv_head_t kv;
    int kv_head, first_row;
    int first, count; // queries
    int spans;
} bundle_t;

static kv_head_t kv_head_of(const attention_t *step, const segment_t *segment, int head) {
    return (kv_head_t){segment->pages, step->page_offset + head * step->head_bytes, step->head_dim};
}

static void store_row(const pass_t *pass, int row, scratch_t *scratch) {
    const attention_t *step = &pass->step->attention;
    float *key = scratch->queries.queries[0];
    for (int head = 0; head < step->kv_heads; head++) {
        kv_head_t kv = kv_head_of(step, segment_of(pass, row), head);
        int channel = head * step->head_dim;
        pass->kernels->rotate(row_of(pass, step->k, row) + channel, row_of(pass, step->turns, row),
                              step->turns.width / 2, step->head_dim, 1, key);
        pass->kernels->store_kv(&kv, position_of(pass, row), key,
                                row_of(pass, step->v, row) + channel);
    }
}

static bundle_t bundle_at(const attention_job_t *job, int index) {
    int s = 0;
    while (index >= job->first_bundle[s + 1]) s++;
    index -= job->first_bundle[s];
    const segment_t *segment = &job->pass->segments[s];
    int queries = segment->rows * job->group, per_head = CEIL_DIV(queries, SPAN_QUERIES);
    bundle_t bundle = {.kv_head = index / per_head,
                       .first_row = job->pass->first_row[s],
                       .first = index % per_head * SPAN_QUERIES};
    bundle.kv = kv_head_of(&job->pass->step->attention, segment, bundle.kv_head);
    bundle.count = MIN(SPAN_QUERIES, queries - bundle.first);
    bundle.spans =
        (segment->position + (bundle.first + bundle.count - 1) / job->group) / SPAN_TOKENS + 1;
    return bundle;
}

static int row_of_query(const attention_job_t *job, const bundle_t *bundle, int query) {
    return bundle->first_row + (bundle->first + query) / job->group;
}

static float *head_of_query(const attention_job_t *job, const bundle_t *bundle, int query,
                            buffer_t buffer) {
    int head = bundle->kv_head * job->group + (bundle->first + query) % job->group;
    return row_of(job->pass, buffer, row_of_query(job, bundle, query)) + head * bundle->kv.head_dim;
}

static void load_queries(const attention_job_t *job, const bundle_t *bundle, queries_t *queries) {
    const pass_t *pass = job->pass;
    const attention_t *step = &pass->step->attention;
    queries->count = bundle->count;
    for (int q = 0; q < bundle->count; q++) {
        int row = row_of_query(job, bundle, q);
        queries->visible[q] = position_of(pass, row) + 1;
        pass->kernels->rotate(head_of_query(job, bundle, q, step->q),
                              row_of(pass, step->turns, row), step->turns.width / 2, step->head_dim,
                              step->scale, queries->queries[q]);
    }
}

static void merge_span(const attention_job_t *job, const bundle_t *bundle, partial_t *total,
                       const partial_t *next) {
    for (int q = 0; q < bundle->count; q++)
        job->pass->kernels->merge(total + q, next + q, bundle->kv.head_dim);
}

static void write_results(const attention_job_t *job, const bundle_t *bundle,
                          const partial_t *total) {
    for (int q = 0; q < bundle->count; q++) {
        float *out = head_of_query(job, bundle, q, job->pass->step->attention.out);
        float inverse = 1 / total[q].weight;
        for (int i = 0; i < bundle->kv.head_dim; i++) out[i] = total[q].values[i] * inverse;
    }
}

static void attend_bundle(const void *argument, int task, int thread) {
    const attention_job_t *job = argument;
    scratch_t *scratch = &job->pass->plan->scratch[thread];
    bundle_t bundle = bundle_at(job, task);
    load_queries(job, &bundle, &scratch->queries);
    for (int span = 0; span < bundle.spans; span++) {
        job->pass->kernels->attend(&bundle.kv, span, &scratch->queries,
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
    queries_t *queries = &job->pass->plan->scratch[thread].queries;
    int index = task / job->spans, span = task % job->spans;
    bundle_t bundle = bundle_at(job, index);
    if (span >= bundle.spans) return;
    load_queries(job, &bundle, queries);
    job->pass->kernels->attend(&bundle.kv, span, queries, partials_of(job, index, span));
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

void run_attention(const pass_t *pass) {
    const attention_t *step = &pass->step->attention;
    const plan_t *plan = pass->plan;
    each_row(pass, store_row);

    attention_job_t job = {.pass = pass, .group = step->heads / step->kv_heads};
    for (int s = 0; s < pass->segment_count; s++) {
        const segment_t *segment = &pass->segments[s];
        int queries = segment->rows * job.group;
        job.first_bundle[s + 1] =
            job.first_bundle[s] + step->kv_heads * CEIL_DIV(queries, SPAN_QUERIES);
        job.spans = MAX(job.spans, CEIL_DIV(segment->position + segment->rows, SPAN_TOKENS));
        job.widest = MAX(job.widest, MIN(queries, SPAN_QUERIES));
    }
    int bundles = job.first_bundle[pass->segment_count];
    bool by_span = plan->threads > 1 && job.spans > 1 &&
                   bundles < TASKS_PER_THREAD * plan->threads &&
                   (int64_t)bundles * job.spans * job.widest <= MAX_PARTIALS;
    if (by_span) {
        pool_run(plan->pool, attend_span, &job, bundles * job.spans);
        pool_run(plan->pool, merge_bundle, &job, bundles);
    } else {
        pool_run(plan->pool, attend_bundle, &job, bundles);
    }
}
