// Streams and events. Work takes no time, so an event is reached as soon as it is recorded.
#include <chrono>

#include "device.h"

struct CUstream_st {};

struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

API cudaError_t cudaStreamSynchronize(cudaStream_t) {
  count("sync", "cudaStreamSynchronize");
  return refuse_in_capture("cudaStreamSynchronize");
}

API cudaError_t cudaDeviceSynchronize() {
  count("sync", "cudaDeviceSynchronize");
  return refuse_in_capture("cudaDeviceSynchronize");
}

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t, unsigned) {
  event->recorded = std::chrono::steady_clock::now();
  return cudaSuccess;
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

API cudaError_t cudaEventQuery(cudaEvent_t) { return refuse_in_strict_capture("cudaEventQuery"); }

// A kind of its own, because this is how a finished step is rightly read.
API cudaError_t cudaEventSynchronize(cudaEvent_t) {
  count("event wait", "cudaEventSynchronize");
  return refuse_in_strict_capture("cudaEventSynchronize");
}

API cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return cudaSuccess;
}
