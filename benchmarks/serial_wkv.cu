// The baseline of benchmarks/gpu.py: WKV as RWKV's own kernel arranges it. One thread walks all of
// time for one (batch, channel). Backward walks twice, and keeps two floats a token in between.
// They are in global memory here, which is where thread-local arrays live too, so that any length
// fits. As C++, the same threads run in a loop on the host.
#include "arithmetic.h"

#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll 4")
#else
#define UNROLL
#endif

using In = const float* __restrict__;
using Out = float* __restrict__;

WKV_INLINE void forward(int64_t at, int64_t steps, int64_t stride, float w, float u, In k, In v,
                        Out y) {
  History h = empty_history();
  UNROLL for (int64_t t = 0; t < steps; ++t, at += stride) {
    y[at] = output(step(h, w, u, k[at], v[at]), v[at]);
  }
}

WKV_INLINE Grads backward(int64_t at, int64_t steps, int64_t stride, float w, float u, In k, In v,
                          In y, In grad_y, Out grad_k, Out grad_v, Out shares, Out scales) {
  History h = empty_history();
  float num_by_w = 0.f, den_by_w = 0.f, grad_w = 0.f, grad_u = 0.f;
  UNROLL for (int64_t t = 0; t < steps; ++t, at += stride) {
    const Mix mix = output_mix(h, u, k[at]);
    grad_w += grad_y[at] * mix.past * (num_by_w - y[at] * den_by_w);
    grad_u += grad_y[at] * mix.fresh * (v[at] - y[at]);
    shares[at] = grad_y[at] * fmaxf(mix.past, mix.fresh), scales[at] = fmaxf(h.scale, u + k[at]);
    num_by_w -= h.num, den_by_w -= h.den;
    const float kept = advance(h, w, k[at], v[at]).past;
    num_by_w *= kept, den_by_w *= kept;
  }
  History later = empty_history();  // of the outputs after this token
  UNROLL for (int64_t t = 0; t < steps; ++t) {
    at -= stride;
    const float direct = shares[at] * exp_negative(scales[at] - (u + k[at]));
    const float reach = exp_negative(-(k[at] + later.scale));
    grad_k[at] = direct * (v[at] - y[at]) + reach * (later.den * v[at] - later.num);
    grad_v[at] = direct + reach * later.den;
    join(later, w, {shares[at] * y[at], shares[at], -scales[at]});
  }
  return {0.f, 0.f, grad_w * w, grad_u};
}

struct Arrays {
  float *time_decay, *time_first, *k, *v, *y, *grad_y, *grad_k, *grad_v, *grad_time, *shares,
      *scales;
};

WKV_INLINE void run(int64_t thread, int64_t batch, int64_t steps, int64_t channels, Arrays a) {
  if (thread >= batch * channels) return;
  const int64_t b = thread / channels, c = thread % channels, at = b * steps * channels + c;
  const float w = decay_rate(a.time_decay[c]), u = a.time_first[c];
  if (!a.grad_y) return forward(at, steps, channels, w, u, a.k, a.v, a.y);
  const Grads grads = backward(at, steps, channels, w, u, a.k, a.v, a.y, a.grad_y, a.grad_k,
                               a.grad_v, a.shares, a.scales);
  a.grad_time[b * 2 * channels + c] = grads.w, a.grad_time[(b * 2 + 1) * channels + c] = grads.u;
}

#ifdef __CUDACC__
__global__ void grid(int64_t batch, int64_t steps, int64_t channels, Arrays arrays) {
  run(int64_t{blockIdx.x} * blockDim.x + threadIdx.x, batch, steps, channels, arrays);
}
#endif

extern "C" int serial(int64_t batch, int64_t steps, int64_t channels, Arrays* arrays,
                      void* stream) {
#ifdef __CUDACC__
  grid<<<ceil_div(batch * channels, 32), 32, 0, (cudaStream_t)stream>>>(batch, steps, channels,
                                                                        *arrays);
  return cudaGetLastError();
#else
  for (int64_t thread = 0; thread < batch * channels; ++thread)
    run(thread, batch, steps, channels, *arrays);
  return 0;
#endif
}
