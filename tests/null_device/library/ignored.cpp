// Calls that succeed and do nothing: they queue no work, make nobody wait and return nothing that
// matters. CUDA's headers are left out, so that one signature serves for all.
#define IGNORE(name) \
  extern "C" __attribute__((visibility("default"))) int name() { return 0; }

IGNORE(__cudaInitModule)
IGNORE(__cudaRegisterFatBinaryEnd)
IGNORE(__cudaRegisterVar)
IGNORE(__cudaUnregisterFatBinary)

IGNORE(cudaFuncSetAttribute)
IGNORE(cudaGraphDestroy)
IGNORE(cudaSetDevice)
IGNORE(cudaStreamWaitEvent)

IGNORE(cuFuncSetCacheConfig)
IGNORE(cuInit)
IGNORE(cuLogsRegisterCallback)
IGNORE(cuLogsUnregisterCallback)
IGNORE(cuModuleUnload)
IGNORE(cuTensorMapEncodeTiled)

IGNORE(cublasGetMathMode)
IGNORE(cublasSetMathMode)
IGNORE(cublasSetWorkspace_v2)
IGNORE(cublasLtMatmulDescCreate)
IGNORE(cublasLtMatmulDescDestroy)
IGNORE(cublasLtMatmulDescSetAttribute)
IGNORE(cublasLtMatmulPreferenceCreate)
IGNORE(cublasLtMatmulPreferenceDestroy)
IGNORE(cublasLtMatmulPreferenceSetAttribute)
IGNORE(cublasLtMatrixLayoutCreate)
IGNORE(cublasLtMatrixLayoutDestroy)
IGNORE(cublasLtMatrixLayoutSetAttribute)
