// Graph capture and its rules, as in CUDA's thread-local mode, for one capture at a time.
#include <utility>

#include "device.h"

struct CUgraph_st {
  std::map<std::string, long> nodes;  // how many of each name
};

namespace {

struct Capture {
  cudaGraph_t graph = nullptr;  // null between captures
  cudaStream_t stream = nullptr;
  unsigned long long id = 0;

  bool takes(cudaStream_t other) const { return graph && other == stream; }
};

STATE(Capture, capture)
thread_local bool thread_is_capturing = false;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

}  // namespace

cudaError_t refuse_in_capture(const std::string& call) {
  return thread_is_capturing ? violation(call + " during a capture") : cudaSuccess;
}

cudaError_t refuse_in_strict_capture(const std::string& call) {
  return thread_mode == cudaStreamCaptureModeRelaxed ? cudaSuccess : refuse_in_capture(call);
}

cudaError_t enqueue(const std::string& name, cudaStream_t stream) {
  Lock lock = lock_device();
  if (capture().takes(stream)) {
    capture().graph->nodes[name]++;
    return cudaSuccess;
  }
  // On another stream it would run once, now, and be missing from every replay.
  if (auto error = refuse_in_capture(name + " on another stream")) return error;
  count("launch", name);
  return cudaSuccess;
}

API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  Lock lock = lock_device();
  if (!stream) return violation("a capture of the default stream");
  if (capture().graph) return violation("a second capture at once");
  capture() = {new CUgraph_st, stream, capture().id + 1};
  thread_is_capturing = true;
  return cudaSuccess;
}

API cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Lock lock = lock_device();
  *graph = std::exchange(capture().graph, nullptr);
  thread_is_capturing = false;
  count("capture", "graph");
  return cudaSuccess;
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock = lock_device();
  *status = capture().takes(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

API cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependencies) {
  Lock lock = lock_device();
  if (id) *id = capture().id;
  if (graph) *graph = capture().graph;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

// PyTorch asks only for the number, to warn of an empty graph.
API cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* total) {
  *total = 0;
  for (const auto& [name, times] : graph->nodes) *total += times;
  return cudaSuccess;
}

// A graph is never freed, so it serves as its own executable.
API cudaError_t cudaGraphInstantiateWithFlags(
    cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  return refuse_in_strict_capture("cudaGraphExecDestroy");
}

API cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (auto error = refuse_in_capture("a graph replay")) return error;
  for (const auto& [name, times] : reinterpret_cast<cudaGraph_t>(executable)->nodes) {
    count("graph node", name, times);
  }
  return enqueue("graph replay", stream);
}
