// WKV for one token of one channel, forward and backward. The CPU and CUDA kernels both use this.
// It has selects and no branches, so that a compiler can vectorise a loop over channels.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define WKV_INLINE __host__ __device__ __forceinline__
#else
#define WKV_INLINE inline __attribute__((always_inline))
#endif

template <class To, class From>
WKV_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

WKV_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#ifdef __CUDA_ARCH__
WKV_INLINE float select(bool first, float a, float b) { return first ? a : b; }
WKV_INLINE float exp_negative(float x) { return __expf(-x); }
WKV_INLINE float reciprocal(float x) { return __fdividef(1.f, x); }
#else
// With `?:`, GCC copies the code that follows into both branches, and then vectorises both.
WKV_INLINE float select(bool first, float a, float b) {
  const uint32_t mask = -uint32_t{first};
  return bit_cast<float>((bit_cast<uint32_t>(a) & mask) | (bit_cast<uint32_t>(b) & ~mask));
}

// e^-x for x >= 0, as 2^n times a polynomial. It is 0 before products of it turn denormal and slow.
WKV_INLINE float exp_negative(float x) {
  // Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold with the exponent's bias.
  constexpr float kRound = 12582912.f + 127.f;
  const float rounded = kRound - x * 1.442695041f;
  const float r = (kRound - rounded) * 0.6931471806f - x;  // within ln(2) / 2 of 0
  const float tail = 0.49999232f + r * (0.16667114f + r * (0.04189011f + r * 0.00831253f));
  const float power = bit_cast<float>(bit_cast<uint32_t>(rounded) << 23);
  const float result = (1.f + r * (1.f + r * tail)) * power;
  return select(x > 60.f, 0.f, result);
}
WKV_INLINE float reciprocal(float x) { return 1.f / x; }
#endif

// Unlike fmaxf and fminf, these pass on a NaN in `x`.
WKV_INLINE float at_least(float x, float floor) { return select(x < floor, floor, x); }
WKV_INLINE float at_most(float x, float ceiling) { return select(x > ceiling, ceiling, x); }

struct Bfloat16 {
  uint16_t bits;
  Bfloat16() = default;
  WKV_INLINE explicit Bfloat16(float x) {
    const uint32_t word = bit_cast<uint32_t>(x);
    const uint32_t nearest_even = (word + 0x7fff + (word >> 16 & 1)) >> 16;
    bits = x == x ? nearest_even : 0x7fc0;
  }
  WKV_INLINE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// The sums over past tokens of weight * v and of weight are num * e^scale and den * e^scale.
// `scale` follows the largest weight, so that nothing overflows.
struct History {
  float num, den, scale;
};

// An empty history is one token of value 0 with this key, so that even with keys of -inf there is
// no inf - inf and no 0 / 0.
constexpr float kNoScale = -1e38f;

WKV_INLINE History empty_history() { return {0.f, 1.f, kNoScale}; }

WKV_INLINE History cleared_if(bool reset, History h) {
  return {reset ? 0.f : h.num, reset ? 1.f : h.den, reset ? kNoScale : h.scale};
}

// Capped so that its product with a zero gradient is zero.
WKV_INLINE float decay_rate(float time_decay) { return at_most(expf(time_decay), 1e30f); }

// Factors for the history and for what joins it.
struct Mix {
  float past, fresh;
};

// Two weights, of which the larger is 1, from the log of fresh over past.
WKV_INLINE Mix weigh(float lead) {
  const float lesser = exp_negative(fabsf(lead));
  return {select(lead > 0.f, lesser, 1.f), select(lead > 0.f, 1.f, lesser)};
}

WKV_INLINE Mix normalised(Mix mix, float den) {
  const float norm = reciprocal(mix.past * den + mix.fresh);
  return {mix.past * norm, mix.fresh * norm};
}

// The weights of the history and of this token in the output.
WKV_INLINE Mix output_mix(History h, float u, float k) {
  return normalised(weigh((k - h.scale) + u), h.den);
}

// Decay `h` by e^-decay and add `later` to it. Returns the factors that were applied to the two.
WKV_INLINE Mix join(History& h, float decay, History later) {
  const float faded = h.scale - decay, lead = later.scale - faded;
  Mix mix = weigh(lead);
  // Give back what rounding took from `faded`, which would add up over a long sequence. At the size
  // of a mask that is the whole decay, and den would underflow.
  mix.past += mix.past * select(fabsf(faded) < 1e5f, (h.scale - faded) - decay, 0.f);
  h = {mix.past * h.num + mix.fresh * later.num, mix.past * h.den + mix.fresh * later.den,
       select(lead > 0.f, later.scale, faded)};
  return mix;
}

WKV_INLINE Mix advance(History& h, float w, float k, float v) { return join(h, w, {v, 1.f, k}); }

// All that the output and the gradients need of one token.
struct Step {
  float num, den;  // of the history before it
  Mix out, update;
};

WKV_INLINE Step step(History& h, float w, float u, float k, float v) {
  const History before = h;
  return {before.num, before.den, output_mix(before, u, k), advance(h, w, k, v)};
}

// The same with one exponential and not two: the output's odds are the update's, times
// `boost` = e^(u - w). Only where |u - w| <= kMild, since an update's lesser weight may underflow.
constexpr float kMild = 40.f;

WKV_INLINE Step mild_step(History& h, float w, float boost, float k, float v) {
  const History before = h;
  const Mix update = advance(h, w, k, v);
  return {before.num, before.den, normalised({update.past, update.fresh * boost}, before.den),
          update};
}

WKV_INLINE float output(Step s, float v) { return s.out.past * s.num + s.out.fresh * v; }

// The gradient of the loss with respect to a history's num and den, at a fixed scale. Between
// tiles it is held multiplied by den, which makes it the same at any scale.
struct Adjoint {
  float num, den;
  WKV_INLINE Adjoint operator*(float x) const { return {num * x, den * x}; }
};

WKV_INLINE Adjoint cleared_if(bool reset, Adjoint g) {
  return {reset ? 0.f : g.num, reset ? 0.f : g.den};
}

// The part of the adjoint before a token that comes from that token's own output.
WKV_INLINE Adjoint own_adjoint(Step s, float v, float grad_y) {
  return Adjoint{1.f, -output(s, v)} * (grad_y * s.out.past);
}

struct Grads {
  float k, v, w, u;
};

// Take `g` from after a token to before it.
WKV_INLINE Grads retreat(Adjoint& g, Step s, float v, float grad_y) {
  const float direct = grad_y * s.out.fresh;
  // v - y, written so that it does not cancel where this token outweighs the history.
  const float grad_u = direct * s.out.past * (v * s.den - s.num);
  const Adjoint past = g * s.update.past, fresh = g * s.update.fresh,
                own = own_adjoint(s, v, grad_y);
  g = {past.num + own.num, past.den + own.den};
  return {grad_u + fresh.num * v + fresh.den, direct + fresh.num,
          -(past.num * s.num + past.den * s.den), grad_u};
}
