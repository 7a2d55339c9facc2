// What the device says of itself: one H100 80GB under CUDA 13.
#include <dlfcn.h>

#include <cstring>

#include "device.h"

static_assert(CUDART_VERSION / 1000 == 13, "cudaDeviceProp must have the layout that torch expects");

static int attribute_value(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return MAX_THREADS;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxGridDimX: return MAX_GRID_X;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return MAX_GRID_YZ;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MAX_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1980000;  // kHz
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;  // most others ask whether a feature is there
  }
}

API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_value(attribute);
  return cudaSuccess;
}

// The driver and the runtime number their attributes alike.
API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute_value(attribute);
  return CUDA_SUCCESS;
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "Null H100");
  device->totalGlobalMem = TOTAL_BYTES;
  device->major = attribute_value(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = attribute_value(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute_value(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = MAX_THREADS;
  device->maxThreadsDim[2] = 64;
  device->maxThreadsPerMultiProcessor = attribute_value(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = attribute_value(cudaDevAttrMaxBlocksPerMultiprocessor);
  device->maxGridSize[0] = MAX_GRID_X;
  device->maxGridSize[1] = device->maxGridSize[2] = MAX_GRID_YZ;
  device->regsPerBlock = attribute_value(cudaDevAttrMaxRegistersPerBlock);
  device->regsPerMultiprocessor = attribute_value(cudaDevAttrMaxRegistersPerMultiprocessor);
  device->sharedMemPerBlock = DEFAULT_SHARED_BYTES;
  device->sharedMemPerBlockOptin = MAX_SHARED_BYTES;
  device->sharedMemPerMultiprocessor = attribute_value(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->l2CacheSize = attribute_value(cudaDevAttrL2CacheSize);
  return cudaSuccess;
}

template <typename Result, typename Value>
static Result answer(Value* place, Value value) {
  *place = value;
  return Result{};  // success, to the runtime and the driver alike
}

API cudaError_t cudaGetDeviceCount(int* devices) { return answer<cudaError_t>(devices, 1); }
API cudaError_t cudaGetDevice(int* index) { return answer<cudaError_t>(index, 0); }
API cudaError_t cudaDriverGetVersion(int* version) { return answer<cudaError_t>(version, 13000); }
API cudaError_t cudaRuntimeGetVersion(int* version) { return answer<cudaError_t>(version, 13000); }
API CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, 13000); }
API CUresult cuDeviceGetCount(int* devices) { return answer<CUresult>(devices, 1); }
API CUresult cuDeviceGet(CUdevice* device, int) { return answer<CUresult>(device, 0); }
API CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, 0); }
API CUresult cuCtxGetLimit(size_t* bytes, CUlimit) { return answer<CUresult>(bytes, size_t{1024}); }

struct CUctx_st {};

API CUresult cuCtxGetCurrent(CUcontext* context) {
  static CUctx_st only;
  return answer<CUresult>(context, &only);
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return answer<CUresult>(active, 1);
}

API const char* cudaGetErrorName(cudaError_t) { return "cudaErrorNullDevice"; }

API const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the null device refused the call";
}

API CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer<CUresult>(text, cudaGetErrorString(static_cast<cudaError_t>(error)));
}

API cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long,
    cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
