// Device memory is address space and nothing more: it costs no RAM, and a host read of it faults.
#include <sys/mman.h>

#include <cstring>

#include "device.h"

namespace {

class Allocations {
 public:
  void* allocate(size_t bytes, int protection) {
    void* start = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    sizes_[static_cast<char*>(start)] = bytes;
    used_ += bytes;
    return start;
  }

  void adopt(void* start, size_t bytes) { sizes_[static_cast<char*>(start)] = bytes; }

  bool disown(void* start) { return sizes_.erase(static_cast<char*>(start)); }

  cudaError_t release(void* start) {
    auto found = sizes_.find(static_cast<char*>(start));
    if (found == sizes_.end()) return start ? cudaErrorInvalidValue : cudaSuccess;
    munmap(start, found->second);
    used_ -= found->second;
    sizes_.erase(found);
    return cudaSuccess;
  }

  bool contains(const void* pointer) const {
    const char* address = static_cast<const char*>(pointer);
    auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return false;
    const auto& [start, bytes] = *std::prev(after);
    return address < start + bytes;
  }

  size_t used() const { return used_; }

 private:
  std::map<const char*, size_t> sizes_;
  size_t used_ = 0;
};

STATE(Allocations, device_memory)
STATE(Allocations, pinned_memory)

size_t free_bytes() { return TOTAL_BYTES - CONTEXT_BYTES - device_memory().used(); }

}  // namespace

bool is_on_device(const void* pointer) {
  Lock lock = lock_device();
  return device_memory().contains(pointer);
}

bool is_pinned(const void* pointer) {
  Lock lock = lock_device();
  return pinned_memory().contains(pointer);
}

API cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (auto error = refuse_in_strict_capture("cudaMalloc")) return error;
  Lock lock = lock_device();
  *pointer = bytes <= free_bytes() ? device_memory().allocate(bytes, PROT_NONE) : nullptr;
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

API cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  if (auto error = refuse_in_strict_capture("cudaHostAlloc")) return error;
  Lock lock = lock_device();
  *pointer = pinned_memory().allocate(bytes, PROT_READ | PROT_WRITE);
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

API cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  Lock lock = lock_device();
  if (pinned_memory().contains(pointer)) return cudaErrorHostMemoryAlreadyRegistered;
  pinned_memory().adopt(pointer, bytes);
  return cudaSuccess;
}

API cudaError_t cudaHostUnregister(void* pointer) {
  Lock lock = lock_device();
  return pinned_memory().disown(pointer) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

// A real device finishes all its work before it frees anything.
static cudaError_t release(Allocations& memory, void* pointer, const char* call) {
  if (auto error = refuse_in_strict_capture(call)) return error;
  Lock lock = lock_device();
  if (pointer) count("sync", call);
  return memory.release(pointer);
}

API cudaError_t cudaFree(void* pointer) { return release(device_memory(), pointer, "cudaFree"); }

API cudaError_t cudaFreeHost(void* pointer) {
  return release(pinned_memory(), pointer, "cudaFreeHost");
}

API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock = lock_device();
  *free = free_bytes();
  *total = TOTAL_BYTES;
  return cudaSuccess;
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (is_on_device(pointer)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

// Triton asks this of every tensor that it passes, and so refuses one that is on the host.
API CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  const void* address = reinterpret_cast<const void*>(pointer);
  if (!is_on_device(address) && !is_pinned(address)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}

API cudaError_t cudaMemcpyAsync(
    void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  const bool to_device = is_on_device(target), from_device = is_on_device(source);
  if (to_device && from_device) return enqueue("copy on the device", stream);
  const std::string name = to_device ? "copy to the device" : "copy to the host";
  // The driver stages unpinned memory through a buffer of its own, and the host waits for that.
  if (!is_pinned(to_device ? source : target)) {
    count("pageable copy", name);
    if (auto error = refuse_in_capture("a pageable " + name)) return error;
  }
  if (!to_device) memset(target, 0, bytes);
  return enqueue(name, stream);
}

API cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
  return enqueue("memset", stream);
}
