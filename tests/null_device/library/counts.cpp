// The record of what was asked of the device, which the tests read.
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "device.h"

using Counts = std::map<std::string, long>;  // by "kind\tname"
STATE(Counts, counts)
STATE(std::recursive_mutex, mutex)
STATE(std::string, report)

// A kernel launch returns nothing to PyTorch, which asks afterwards.
static thread_local cudaError_t last_error = cudaSuccess;

Lock lock_device() { return Lock(mutex()); }

void count(const char* kind, const std::string& name, long times) {
  Lock lock = lock_device();
  counts()[kind + ("\t" + name)] += times;
}

cudaError_t violation(const std::string& what) {
  count("violation", what);
  // PyTorch's exception will not say which rule was broken.
  fprintf(stderr, "null device: %s\n", what.c_str());
  return last_error = cudaErrorStreamCaptureUnsupported;
}

API cudaError_t cudaPeekAtLastError() { return last_error; }
API cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

// A line of "kind\tname\tcount" for everything since the last call.
API const char* null_take_counts() {
  Lock lock = lock_device();
  report().clear();
  for (const auto& [key, times] : counts()) report() += key + "\t" + std::to_string(times) + "\n";
  counts().clear();
  return report().c_str();
}

// The body of every function that no file here defines. To return success would hide whatever it
// does from the counts.
API void null_unimplemented(const char* name) {
  fprintf(stderr, "null device: %s is not implemented; add it to tests/null_device/library\n", name);
  abort();
}
