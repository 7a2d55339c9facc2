// Kernel launches: PyTorch's through the runtime, and Triton's through the driver.
#include "device.h"

namespace {

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// The compiler turns kernel<<<...>>>() into a push, and a pop inside the kernel's host stub.
thread_local LaunchConfiguration pushed;

// Mangled names by host stub. They point into PyTorch's libraries, which are never unloaded.
using Names = std::map<const void*, const char*>;
STATE(Names, names)

cudaError_t launch(const std::string& name, dim3 grid, cudaStream_t stream) {
  if (grid.x > MAX_GRID_X || grid.y > MAX_GRID_YZ || grid.z > MAX_GRID_YZ) {
    return violation(name + " has too large a grid");
  }
  return enqueue(name, stream);
}

cudaError_t launch_stub(const void* stub, dim3 grid, cudaStream_t stream) {
  Lock lock = lock_device();
  return launch(names().at(stub), grid, stream);
}

}  // namespace

API void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

API void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  Lock lock = lock_device();
  names()[stub] = name;
}

API unsigned __cudaPushCallConfiguration(
    dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

API cudaError_t __cudaPopCallConfiguration(
    dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

API cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

API cudaError_t __cudaLaunchKernel(
    const void* stub, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch_stub(stub, grid, stream);
}

API cudaError_t cudaLaunchKernel(
    const void* stub, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch_stub(stub, grid, stream);
}

API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void**) {
  return launch_stub(stub, config->gridDim, config->stream);
}

// Plausible values, from which PyTorch and CUB size their grids.
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = MAX_THREADS;
  attributes->numRegs = 32;
  return cudaSuccess;
}

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

struct CUmod_st {};

struct CUfunc_st {
  std::string name;
  unsigned shared_bytes_allowed = DEFAULT_SHARED_BYTES;
};

API CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = new CUmod_st;
  return static_cast<CUresult>(refuse_in_capture("loading a kernel"));
}

// Called once for each variant of a kernel, whether it was compiled now or found in the cache on
// disk. So a late compile shows even when the cache is warm.
API CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  count("compile", name);
  *function = new CUfunc_st{name};
  return CUDA_SUCCESS;
}

API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
  return CUDA_SUCCESS;
}

// Triton tries the attributes of newer drivers first, and goes by whether they are refused.
API CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > MAX_SHARED_BYTES) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  function->shared_bytes_allowed = value;
  return CUDA_SUCCESS;
}

API CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  if (config->sharedMemBytes > function->shared_bytes_allowed) {
    return static_cast<CUresult>(violation(function->name + " takes too much shared memory"));
  }
  const dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  return static_cast<CUresult>(launch(function->name, grid, config->hStream));
}
