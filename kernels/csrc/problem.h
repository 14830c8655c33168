// The arguments of one call. `Problem` in native.py has the same fields in the same order.
#pragma once

#include <cstdint>

enum Dtype : int64_t { kFloat32, kBfloat16, kFloat16 };

// All arrays are contiguous. Those of type void are (B, T, C) in `dtype`.
struct Problem {
  int64_t batch, steps, channels, dtype;
  int64_t spans, span_steps;  // pieces of time that run side by side; the CPU has one
  int64_t threads;            // CPU
  int64_t device;             // CUDA
  void* stream;               // CUDA

  const float *time_decay, *time_first;  // (C,)
  const void *k, *v;
  const float* state;    // (B, 2, C), or null for an empty history
  const uint8_t* reset;  // (B, T), or null
  void* y;
  float* new_state;    // (B, 2, C)
  float* checkpoints;  // (B, tiles + 1, 3, C): the history before each tile and at the end; or null
  float* scratch;      // (B, spans, kScratchRows, C), if there are several spans

  const void* grad_y;           // null in the forward pass
  const float* grad_new_state;  // or null
  void *grad_k, *grad_v;
  float* grad_state;  // or null
  float*
      grad_time;  // (B, spans, 2, C): shares of time_decay's and time_first's, summed by the caller
};
