// cuBLAS. A product counts as one operation, although the real library may launch two kernels.
//
// These functions declare only the leading parameters that they read, which C's calling convention
// allows. So cuBLAS's own headers are not included.
#include "device.h"

struct Handle {
  cudaStream_t stream = nullptr;
};

API int cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return refuse_in_capture("cublasCreate");
}

API int cublasLtCreate(Handle** handle) { return cublasCreate_v2(handle); }

// From 12.9 on, PyTorch leaves FP8 products with a scale for each row to cuBLAS.
API size_t cublasLtGetVersion() { return 130000; }

API int cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

static int multiply(cudaStream_t stream) { return enqueue("cuBLAS", stream); }

API int cublasGemmEx(Handle* handle) { return multiply(handle->stream); }
API int cublasGemmStridedBatchedEx(Handle* handle) { return multiply(handle->stream); }
API int cublasDgemm_v2(Handle* handle) { return multiply(handle->stream); }
API int cublasSgemm_v2(Handle* handle) { return multiply(handle->stream); }
API int cublasSgemmStridedBatched(Handle* handle) { return multiply(handle->stream); }

using Unread = void*;

API int cublasLtMatmulAlgoGetHeuristic(
    Handle*, Unread, Unread, Unread, Unread, Unread, Unread, int, Unread, int* algorithms_found) {
  *algorithms_found = 1;
  return 0;
}

API int cublasLtMatmul(
    Handle*, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread,
    Unread, Unread, size_t, cudaStream_t stream) {
  return multiply(stream);
}
