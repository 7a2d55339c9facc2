// A standing thread pool with work stealing.
//
// A decode step is hundreds of parallel loops of some microseconds each, on cores that other
// processes also want. So no loop waits for a thread to arrive: each thread has a share of the
// tasks, and whoever finishes theirs takes from the others'. A thread that is asleep or has lost
// its core delays only the one task that it may be holding.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"
#include "simd.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#define MAX_THREADS 256
#define SPIN_NANOSECONDS 50000  // about what it costs to sleep and be woken
// Outlasts the Python between two steps. A virtual core that has gone idle is slow to come back.
#define IDLE_NANOSECONDS 2000000
#define YIELD_NANOSECONDS 3000
#define ELEMENTS_PER_TASK 8192
#define OWN_CACHE_LINE _Alignas(128)

// A counter that threads can wait on.
typedef struct {
    OWN_CACHE_LINE atomic_uint count;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Event;

// The tasks from `next` up to `end`. Both lie in one word, so that one exchange claims a task.
typedef struct {
    uint32_t next, end;
} Range;

static struct {
    pthread_mutex_t turn;     // held while a caller runs its calls
    int64_t started;          // threads, counting the caller as thread 0
    atomic_int threads;       // those that the present caller asked for
    _Atomic int64_t refused;  // the bytes of scratch memory that one of its tasks could not get
    Event posted, finished;
    OWN_CACHE_LINE Task *task;
    const void *job;
    _Atomic int64_t unfinished;
    struct {
        OWN_CACHE_LINE _Atomic uint64_t range;
    } shares[MAX_THREADS];
} pool;

static pthread_key_t buffers_key, escape_key;

// A task that gets no scratch memory is left by a jump. That leaks nothing, since kernels hold no
// lock and allocate nothing else.
static void attempt(Task *task, const void *job, int64_t index) {
    jmp_buf escape;
    void *outer = pthread_getspecific(escape_key);
    if (pthread_setspecific(escape_key, &escape))
        pool.refused = sizeof escape;
    else if (!_setjmp(escape))
        task(job, index);
    pthread_setspecific(escape_key, outer);
}

static _Noreturn void give_up(int64_t bytes) {
    pool.refused = bytes;
    _longjmp(*(jmp_buf *)pthread_getspecific(escape_key), 1);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void notify(Event *event) {
    event->count++;
    if (!event->sleepers) return;
    pthread_mutex_lock(&event->lock);
    pthread_mutex_unlock(&event->lock);  // now a sleeper has seen the count, or is truly waiting
    pthread_cond_broadcast(&event->changed);
}

// Sleeping frees the core, and the system can then move onto it the thread that we wait for.
static void wait_for(Event *event, unsigned seen, int64_t spin) {
    for (int64_t start = nanoseconds(), spent; (spent = nanoseconds() - start) < spin;) {
        if (event->count != seen) return;
        // A thread that waits for a job holds no task, so this is the time to let others run.
        if (event == &pool.posted && spent > YIELD_NANOSECONDS) sched_yield();
    }
    pthread_mutex_lock(&event->lock);
    event->sleepers++;
    while (event->count == seen) pthread_cond_wait(&event->changed, &event->lock);
    event->sleepers--;
    pthread_mutex_unlock(&event->lock);
}

static uint64_t as_word(Range range) { return (uint64_t)range.end << 32 | range.next; }

// The owner takes from the front and others from the back, so that it reads memory in order.
static int64_t claim(int share, bool own) {
    uint64_t word = pool.shares[share].range;
    for (;;) {
        Range range = {(uint32_t)word, word >> 32};
        if (range.next >= range.end) return -1;
        int64_t index = own ? range.next++ : --range.end;
        if (atomic_compare_exchange_weak(&pool.shares[share].range, &word, as_word(range)))
            return index;
    }
}

// The job is read only after a claim, and cannot end before that task is counted. So a thread
// that comes late, even by several jobs, never runs one job's task with another's arguments.
static void work(int self) {
    int64_t done = 0;
    for (int threads = pool.threads, i = 0; i < threads; i++)
        for (int64_t index; (index = claim((self + i) % threads, i == 0)) >= 0; done++)
            attempt(pool.task, pool.job, index);
    if (done && atomic_fetch_sub(&pool.unfinished, done) == done) notify(&pool.finished);
}

static void *serve(void *number) {
    for (int self = (intptr_t)number;;) {
        unsigned seen = pool.posted.count;
        bool wanted = self < pool.threads;
        if (wanted) work(self);
        wait_for(&pool.posted, seen, wanted ? IDLE_NANOSECONDS : 0);
    }
    return NULL;
}

void parallel_for(int64_t count, Task *task, const void *job) {
    int64_t threads = pool.threads;
    if (count <= 1 || threads == 1) {
        for (int64_t index = 0; index < count; index++) task(job, index);
        return;
    }
    unsigned seen = pool.finished.count;
    pool.task = task;
    pool.job = job;
    pool.unfinished = count;
    for (int64_t i = 0; i < threads; i++) {
        Range range = {ceil_div(count * i, threads), ceil_div(count * (i + 1), threads)};
        atomic_store_explicit(&pool.shares[i].range, as_word(range), memory_order_release);
    }
    notify(&pool.posted);
    work(0);
    wait_for(&pool.finished, seen, SPIN_NANOSECONDS);
    if (pool.refused) give_up(pool.refused);  // only now has no other thread a use for the job
}

typedef struct {
    Task *task;
    const void *job;
    int64_t rows, rows_per_task;
} RowJob;

static void run_rows(const void *job, int64_t index) {
    const RowJob *j = job;
    int64_t first = index * j->rows_per_task, end = min(first + j->rows_per_task, j->rows);
    for (int64_t row = first; row < end; row++) j->task(j->job, row);
}

void parallel_rows(int64_t rows, int64_t width, Task *task, const void *job) {
    RowJob rows_job = {task, job, rows, ceil_div(ELEMENTS_PER_TASK, max(width, 1))};
    parallel_for(ceil_div(rows, rows_job.rows_per_task), run_rows, &rows_job);
}

int64_t thread_count(void) { return pool.threads; }

// If the system refuses a thread, the others take its share and the next caller tries again.
static void start_threads(int64_t threads) {
    sigset_t all, before;  // signals must reach Python's threads, so ours start with none allowed
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.started < threads; pool.started++) {
        if (pthread_create(&thread, NULL, serve, (void *)(intptr_t)pool.started)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int64_t run_calls(const Call *calls, int64_t count, int64_t threads) {
    pthread_mutex_lock(&pool.turn);
    pool.threads = min(threads, MAX_THREADS);
    if (pool.started < pool.threads) start_threads(pool.threads);
    for (const Call *call = calls; call < calls + count && !pool.refused; call++)
        if (*call->rows) attempt((Task *)call->kernel, call->arguments, *call->rows);
    int64_t refused = atomic_exchange(&pool.refused, 0);
    pthread_mutex_unlock(&pool.turn);
    return refused;
}

typedef struct {
    void *data;
    size_t bytes;
} Buffer;

static void free_buffers(void *buffers) {
    for (int use = 0; use < SCRATCH_USES; use++) free(((Buffer *)buffers)[use].data);
    free(buffers);
}

void *scratch(ScratchUse use, size_t bytes) {
    Buffer *buffers = pthread_getspecific(buffers_key);
    if (!buffers) {
        buffers = calloc(SCRATCH_USES, sizeof(Buffer));
        if (!buffers || pthread_setspecific(buffers_key, buffers)) {
            free(buffers);
            give_up(SCRATCH_USES * sizeof(Buffer));
        }
    }
    Buffer *buffer = &buffers[use];
    if (buffer->bytes < bytes) {
        free(buffer->data);
        buffer->data = aligned_alloc(64, round_up(bytes, 64));
        buffer->bytes = buffer->data ? round_up(bytes, 64) : 0;
        if (!buffer->data) give_up(bytes);
    }
#ifdef __SANITIZE_ADDRESS__  // or a buffer that has once been larger would hide an overrun
    ASAN_POISON_MEMORY_REGION(buffer->data, buffer->bytes);
    ASAN_UNPOISON_MEMORY_REGION(buffer->data, round_up(bytes, 64));
#endif
    return buffer->data;
}

// Also runs in the child of a fork, which has none of the threads and may inherit a held lock.
static void reset(void) {
    memset(&pool, 0, sizeof pool);
    pool.started = 1;
    pthread_mutex_init(&pool.turn, NULL);
    Event *events[] = {&pool.posted, &pool.finished};
    for (int i = 0; i < 2; i++) {
        pthread_mutex_init(&events[i]->lock, NULL);
        pthread_cond_init(&events[i]->changed, NULL);
    }
}

__attribute__((constructor)) static void on_load(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
    pthread_key_create(&buffers_key, free_buffers);
    pthread_key_create(&escape_key, NULL);
}
