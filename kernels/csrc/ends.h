// What one channel of one sequence reads before its walk over time, and writes after it.
// A caller's state is (mean of v, log of the total weight), which has no free scale.
#pragma once

#include "arithmetic.h"
#include "problem.h"

WKV_INLINE History first_history(const Problem& p, int64_t b, int64_t c) {
  if (!p.state) return empty_history();
  const float* state = p.state + b * 2 * p.channels + c;
  return {state[0], 1.f, at_least(state[p.channels], kNoScale)};
}

WKV_INLINE void write_new_state(const Problem& p, int64_t b, int64_t c, History h) {
  float* state = p.new_state + b * 2 * p.channels + c;
  state[0] = h.num / h.den;
  state[p.channels] = h.scale + logf(h.den);
}

WKV_INLINE Adjoint last_adjoint(const Problem& p, int64_t b, int64_t c) {
  const int64_t at = b * 2 * p.channels + c;
  const float grad_mean = p.grad_new_state[at];
  return {grad_mean, p.grad_new_state[at + p.channels] - grad_mean * p.new_state[at]};
}

WKV_INLINE void write_grad_state(const Problem& p, int64_t b, int64_t c, Adjoint g) {
  const int64_t at = b * 2 * p.channels + c;
  // A history that was reset has no gradient, whatever it holds.
  const float mean = p.state && g.num != 0.f ? p.state[at] : 0.f;
  p.grad_state[at] = g.num;
  p.grad_state[at + p.channels] = g.num * mean + g.den;
}

WKV_INLINE void write_grad_time(const Problem& p, int64_t b, int64_t span, int64_t c, float grad_w,
                                float grad_u) {
  float* share = p.grad_time + (b * p.spans + span) * 2 * p.channels + c;
  share[0] = grad_w * decay_rate(p.time_decay[c]);
  share[p.channels] = grad_u;
}

// Channel 0 of the checkpoint before token t, which is the first of a tile.
template <int kTile>
WKV_INLINE float* checkpoint(const Problem& p, int64_t b, int64_t t) {
  return p.checkpoints + (b * ceil_div(p.steps, kTile) + t / kTile) * 3 * p.channels;
}

WKV_INLINE History load_history(const float* at, int64_t stride) {
  return {at[0], at[stride], at[2 * stride]};
}

WKV_INLINE void store_history(float* at, int64_t stride, History h) {
  at[0] = h.num, at[stride] = h.den, at[2 * stride] = h.scale;
}

WKV_INLINE bool is_reset(const Problem& p, int64_t b, int64_t t) {
  return p.reset && p.reset[b * p.steps + t];
}
