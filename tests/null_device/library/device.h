// What the parts of the null device share. ../README.md says what it is for.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <string>

#define API extern "C" __attribute__((visibility("default")))

// PyTorch's libraries call in from their own constructors and destructors, which run before and
// after ours. So state is made at its first use and never destroyed.
#define STATE(Type, name)                \
  static Type& name() {                  \
    static Type* const state = new Type; \
    return *state;                       \
  }

// One lock guards all state. It is recursive because the parts call each other.
using Lock = std::unique_lock<std::recursive_mutex>;
Lock lock_device();

// The H100 that it reports.
constexpr size_t TOTAL_BYTES = 81079ull << 20;
constexpr size_t CONTEXT_BYTES = 600ull << 20;  // an estimate of what the driver keeps for itself
constexpr int MAX_THREADS = 1024;
constexpr int MAX_GRID_X = 2147483647;
constexpr int MAX_GRID_YZ = 65535;
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;
constexpr int MAX_SHARED_BYTES = 227 << 10;

// counts.cpp. The kinds are those of `Kind` in ../device.py.
void count(const char* kind, const std::string& name, long times = 1);
cudaError_t violation(const std::string& what);

// memory.cpp
bool is_on_device(const void* pointer);
bool is_pinned(const void* pointer);

// capture.cpp
// Puts a kernel or a copy on a stream, or into the graph that is being captured from it.
cudaError_t enqueue(const std::string& name, cudaStream_t stream);
// A violation if this thread is capturing.
cudaError_t refuse_in_capture(const std::string& call);
// The same, unless the thread has relaxed its capture mode, as PyTorch's allocators do.
cudaError_t refuse_in_strict_capture(const std::string& call);
