// The thread pool, and the scratch memory of its threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void Task(const void *job, int64_t index);

// Runs task(job, 0) to task(job, count - 1) on any threads, in any order, and waits for them.
void parallel_for(int64_t count, Task *task, const void *job);

// The same for light work on rows of `width` elements: a task takes enough rows to be worth it.
void parallel_rows(int64_t rows, int64_t width, Task *task, const void *job);

int64_t thread_count(void);

// A buffer for each use that can be live at once on one thread.
typedef enum {
    SCRATCH_TASK,
    SCRATCH_PACKED,
    SCRATCH_OPERANDS,
    SCRATCH_JOB,
    SCRATCH_JOB_DATA,
    SCRATCH_USES
} ScratchUse;

// This thread's buffer, aligned to a cache line. It keeps its contents unless it has to grow.
// If there is no memory for it, this does not return: the kernel ends, and `run_calls` says so.
void *scratch(ScratchUse use, size_t bytes);
