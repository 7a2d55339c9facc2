// The simplest loops that reach a processor's limits, for `cpu_limits.py`. Each task is a thread's.
#include "amx.h"
#include "pool.h"

#define SUMS (REGISTERS * 3 / 4)  // enough independent ones to hide an instruction's latency

typedef struct {
    const char *memory;
    int64_t count;  // of bytes, or of multiply-adds, for each task
} Probe;

static volatile float sink;

static void read_share(const void *job, int64_t task) {
    const Probe *probe = job;
    const char *first = probe->memory + task * probe->count;
    uvec seen = {0};
    for (const char *line = first; line < first + probe->count; line += 64) {
        prefetch(line + 2048);
        seen |= (uvec)load_vec(line);
    }
    sink = sum_lanes((vec)seen);
}

INLINE void multiply_vectors(const Probe *probe, bool pairs) {
    vec sums[SUMS], x = splat(sink), total = splat(0);
    UNROLLED (i, SUMS) sums[i] = splat(i);
    for (int64_t left = probe->count; left > 0; left -= SUMS * LANES * (1 + pairs))
        UNROLLED (i, SUMS) sums[i] = (pairs ? mul_add_pairs : mul_add)(x, x, sums[i]);
    UNROLLED (i, SUMS) total += sums[i];
    sink = sum_lanes(total) > 0;
}

#if HAS_AMX

static void multiply_on_amx(const Probe *probe, int64_t parts) {
    amx_configure();
    for (int64_t left = probe->count * parts; left > 0; left -= 4 * 16 * 16 * 32) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
}

static void multiply_floats(const void *job, int64_t task) {
    (void)task, multiply_on_amx(job, AMX_PARTS);
}
static void multiply_pairs(const void *job, int64_t task) { (void)task, multiply_on_amx(job, 1); }

#else

static void multiply_floats(const void *job, int64_t task) {
    (void)task, multiply_vectors(job, false);
}
static void multiply_pairs(const void *job, int64_t task) {
    (void)task, multiply_vectors(job, HAS_PAIRS);
}

#endif

void memory(const Probe *probe, int64_t tasks) { parallel_for(tasks, read_share, probe); }
void float32(const Probe *probe, int64_t tasks) { parallel_for(tasks, multiply_floats, probe); }
void bfloat16(const Probe *probe, int64_t tasks) { parallel_for(tasks, multiply_pairs, probe); }
