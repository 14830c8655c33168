// Launches the kernels of spans.h on the caller's device and stream.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <climits>

#include "spans.h"

namespace {

// 512 threads on each multiprocessor, which `cut` in native.py counts on, cap registers at 128.
template <class Kernel>
__global__ void __launch_bounds__(kBlock, 512 / kBlock) grid(const Problem p, int64_t threads) {
  run_thread<Kernel>(p, threads, blockIdx.x, threadIdx.x);
}

const char* message(cudaError_t error) { return error ? cudaGetErrorString(error) : nullptr; }

}  // namespace

// Both return null, or what went wrong.
extern "C" const char* wkv(const Problem* p) {
  if (const char* error = message(cudaSetDevice(p->device))) return error;
  const auto launch = [p](auto kernel, int64_t blocks, int64_t threads) -> const char* {
    if (blocks > INT_MAX) return "batch x channels is above the largest grid";
    grid<decltype(kernel)><<<blocks, kBlock, 0, (cudaStream_t)p->stream>>>(*p, threads);
    return message(cudaGetLastError());
  };
  switch (p->dtype) {
    case kFloat32: return launch_all<float>(*p, launch);
    case kBfloat16: return launch_all<__nv_bfloat16>(*p, launch);
    case kFloat16: return launch_all<__half>(*p, launch);
    default: return "the CUDA kernel takes fp32, bf16 or fp16";
  }
}

// Whether this device's driver can load the kernels: it may be older than the toolkit.
extern "C" const char* wkv_check(int device) {
  if (const char* error = message(cudaSetDevice(device))) return error;
  cudaFuncAttributes attributes;
  return message(cudaFuncGetAttributes(&attributes, grid<ScanHistory>));
}
