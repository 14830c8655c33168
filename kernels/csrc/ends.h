// What one channel of one sequence reads before its walk over time, and writes after it.
// A caller's state is (mean of v, log of the total weight), which has no free scale.
#pragma once

#include "arithmetic.h"
#include "problem.h"

constexpr int kTile = WKV_TILE;  // tokens between checkpoints

WKV_INLINE History load_history(const float* at, int64_t stride) {
  return {at[0], at[stride], at[2 * stride]};
}

WKV_INLINE void store_history(float* at, int64_t stride, History h) {
  at[0] = h.num, at[stride] = h.den, at[2 * stride] = h.scale;
}

// Channel 0 of the checkpoint before token t, which is the first of a tile or the end.
WKV_INLINE float* checkpoint(const Problem& p, int64_t b, int64_t t) {
  const int64_t per_sequence = ceil_div(p.steps, kTile) + 1;
  return p.checkpoints + (b * per_sequence + ceil_div(t, kTile)) * 3 * p.channels;
}

WKV_INLINE History first_history(const Problem& p, int64_t b, int64_t c) {
  const int64_t at = b * 2 * p.channels + c;
  if (!p.state || p.state[at + p.channels] <= kNoScale) return empty_history();
  return {p.state[at], 1.f, p.state[at + p.channels]};
}

WKV_INLINE void write_last_history(const Problem& p, int64_t b, int64_t c, History h) {
  float* state = p.new_state + b * 2 * p.channels + c;
  state[0] = h.num / h.den;
  state[p.channels] = h.scale + logf(h.den);
  if (p.checkpoints) store_history(checkpoint(p, b, p.steps) + c, p.channels, h);
}

WKV_INLINE Adjoint last_adjoint(const Problem& p, int64_t b, int64_t c) {
  if (!p.grad_new_state) return {0.f, 0.f};
  const float* grad = p.grad_new_state + b * 2 * p.channels + c;
  const History h = load_history(checkpoint(p, b, p.steps) + c, p.channels);
  return {grad[0], grad[p.channels] - grad[0] * (h.num / h.den)};
}

WKV_INLINE void write_grad_state(const Problem& p, int64_t b, int64_t c, Adjoint g) {
  if (!p.grad_state) return;
  float* grad = p.grad_state + b * 2 * p.channels + c;
  // A history that was reset has no gradient, whatever it holds.
  const float mean = g.num != 0.f ? first_history(p, b, c).num : 0.f;
  grad[0] = g.num, grad[p.channels] = g.num * mean + g.den;
}

WKV_INLINE void write_grad_time(const Problem& p, int64_t b, int64_t span, int64_t c, float grad_w,
                                float grad_u) {
  float* share = p.grad_time + (b * p.spans + span) * 2 * p.channels + c;
  share[0] = grad_w * decay_rate(p.time_decay[c]);
  share[p.channels] = grad_u;
}

WKV_INLINE bool is_reset(const Problem& p, int64_t b, int64_t t) {
  return p.reset && p.reset[b * p.steps + t];
}
