// Host side of every image: tensors in, CUDA errors out as Python exceptions.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <atomic>
#include <cstdint>

namespace attn {

using Tensor = tvm::ffi::TensorView;
using OptionalTensor = tvm::ffi::Optional<Tensor>;

inline int divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    TVM_FFI_THROW(RuntimeError) << what << " failed: " << cudaGetErrorString(status);
  }
}

template <class T>
T* data(const Tensor& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

template <class T>
T* data(const OptionalTensor& tensor) {
  return tensor.has_value() ? data<T>(tensor.value()) : nullptr;
}

// Where a launch goes: the tensor's device and the caller's current stream on it.
struct Target {
  int device;
  cudaStream_t stream;

  // The caller has made the device current already. Setting it again gives a context to a thread
  // that has not used CUDA yet, which driver calls need.
  explicit Target(const Tensor& tensor)
      : device(tensor.device().device_id), stream(static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device))) {
    check(cudaSetDevice(device), "cudaSetDevice");
  }
};

// kEarly lets a kernel start before the previous one of its stream has ended (9.0 and later). It must then
// call cudaGridDependencySynchronize() before it touches global memory.
// With kTogether all blocks are resident at once, so that they may wait for each other. Where they cannot be, as on a
// GPU that is shared out among processes, `launch` does nothing and returns false.
enum class Start { kInTurn, kEarly, kTogether };

template <auto kKernel, int kThreads, int kSharedBytes, Start kStart = Start::kInTurn, int kCluster = 1, class Params>
bool launch(const Target& target, int blocks, const Params& params, int shared_bytes = kSharedBytes,
            unsigned cluster = kCluster) {
  static std::atomic<uint64_t> devices_ready{0};
  const uint64_t device_bit = target.device < 64 ? uint64_t{1} << target.device : 0;
  if (!(devices_ready.load() & device_bit)) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
          "raising the shared-memory limit");
    devices_ready |= device_bit;
  }
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> auto& { return (attributes[count++] = {id}).val; };
  if (kStart == Start::kTogether) add(cudaLaunchAttributeCooperative).cooperative = 1;
  if (kStart == Start::kEarly) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config{blocks, kThreads, size_t(shared_bytes), target.stream, attributes, count};
  cudaLaunchKernelEx(&config, kKernel, params);
  const cudaError_t status = cudaGetLastError();
  if (status == cudaErrorCooperativeLaunchTooLarge) return false;
  check(status, "kernel launch");
  return true;
}

}  // namespace attn
