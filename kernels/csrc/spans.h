// The CUDA kernels. Time is cut into spans of whole tiles, and a thread has one channel of one
// span.
//
// Forward: summarise each span from an empty history; scan the summaries for the history before
// each span; walk each span from there. Backward is the same in reverse, for the adjoint, and
// recomputes each tile from its checkpoint. With one span only the walk is needed.
//
// No thread talks to another within a launch, so the tests run all of this on the host.
#pragma once

#include "ends.h"

#ifdef __CUDA_ARCH__
#define WKV_UNROLL _Pragma("unroll")
#else
#define WKV_UNROLL
#endif

constexpr int kBlock = 64;  // small blocks spread evenly over the multiprocessors
constexpr int kScratchRows = WKV_SCRATCH_ROWS;

// Neighbouring threads have neighbouring channels, so a warp's accesses coalesce.
struct Place {
  int64_t b, span, c, begin, end;

  WKV_INLINE Place(const Problem& p, int64_t thread) {
    c = thread % p.channels, span = thread / p.channels % p.spans,
    b = thread / p.channels / p.spans;
    begin = span * p.span_steps;
    end = begin + p.span_steps < p.steps ? begin + p.span_steps : p.steps;
  }
  WKV_INLINE int64_t offset(const Problem& p, int64_t t) const {
    return (b * p.steps + t) * p.channels + c;
  }
};

// A span's summary, which the scan replaces by what enters that span.
WKV_INLINE float* scratch(const Problem& p, int64_t b, int64_t span, int64_t c) {
  return p.scratch + (b * p.spans + span) * kScratchRows * p.channels + c;
}

// All of a tile's loads are issued before the first is used, which hides their latency.
template <class T, bool kWithGrad>
struct Tile {
  float k[kTile], v[kTile], grad_y[kTile];
  unsigned resets = 0;
  int length;

  WKV_INLINE Tile(const Problem& p, const Place& at, int64_t t0) {
    length = at.end - t0 < kTile ? at.end - t0 : kTile;
    T raw[3][kTile];
    uint8_t flags[kTile] = {};
    WKV_UNROLL for (int j = 0; j < kTile; ++j) {
      const int64_t t = t0 + (j < length ? j : 0), offset = at.offset(p, t);
      raw[0][j] = ((const T*)p.k)[offset], raw[1][j] = ((const T*)p.v)[offset];
      if (kWithGrad) raw[2][j] = ((const T*)p.grad_y)[offset];
      if (p.reset) flags[j] = p.reset[at.b * p.steps + t];
    }
    WKV_UNROLL for (int j = 0; j < kTile; ++j) {
      k[j] = float(raw[0][j]), v[j] = float(raw[1][j]);
      if (kWithGrad) grad_y[j] = float(raw[2][j]);
      resets |= unsigned(flags[j] != 0) << j;
    }
  }
  WKV_INLINE bool reset(int j) const { return resets >> j & 1; }
};

// The history that a span leaves, had it started empty, and whether it has a reset.
template <class T>
struct SummariseHistory {
  WKV_INLINE static void run(const Problem& p, int64_t thread) {
    const Place at(p, thread);
    const float w = decay_rate(p.time_decay[at.c]);
    History h = empty_history();
    bool has_reset = false;
    for (int64_t t0 = at.begin; t0 < at.end; t0 += kTile) {
      const Tile<T, false> tile(p, at, t0);
      has_reset |= tile.resets != 0;
      WKV_UNROLL for (int j = 0; j < kTile; ++j) {
        if (j >= tile.length) continue;
        h = cleared_if(tile.reset(j), h);
        advance(h, w, tile.k[j], tile.v[j]);
      }
    }
    float* summary = scratch(p, at.b, at.span, at.c);
    store_history(summary, p.channels, h);
    summary[3 * p.channels] = has_reset;
  }
};

// Visit one channel's summaries in order, or in reverse, with a tile of them loaded at a time.
template <class Visit>
WKV_INLINE void scan(const Problem& p, int64_t b, int64_t c, bool reverse, Visit visit) {
  for (int64_t first = 0; first < p.spans; first += kTile) {
    float* where[kTile];
    float rows[kTile][kScratchRows];
    WKV_UNROLL for (int j = 0; j < kTile; ++j) {
      const int64_t span = first + j < p.spans ? first + j : first;
      where[j] = scratch(p, b, reverse ? p.spans - 1 - span : span, c);
      WKV_UNROLL for (int r = 0; r < kScratchRows; ++r) rows[j][r] = where[j][r * p.channels];
    }
    WKV_UNROLL for (int j = 0; j < kTile; ++j) {
      if (first + j < p.spans) visit(rows[j], where[j]);
    }
  }
}

struct ScanHistory {
  WKV_INLINE static void run(const Problem& p, int64_t thread) {
    const int64_t b = thread / p.channels, c = thread % p.channels;
    // The last span may be shorter, but nothing comes after it.
    const float decay = at_most(decay_rate(p.time_decay[c]) * p.span_steps, 1e30f);
    History h = first_history(p, b, c);
    scan(p, b, c, false, [&](const float* summary, float* entering) {
      store_history(entering, p.channels, h);
      h = cleared_if(summary[3] != 0.f, h);
      join(h, decay, load_history(summary, 1));
    });
  }
};

template <class T>
struct WalkForward {
  WKV_INLINE static void run(const Problem& p, int64_t thread) {
    const Place at(p, thread);
    const float w = decay_rate(p.time_decay[at.c]), u = p.time_first[at.c];
    History h = p.spans > 1 ? load_history(scratch(p, at.b, at.span, at.c), p.channels)
                            : first_history(p, at.b, at.c);
    for (int64_t t0 = at.begin; t0 < at.end; t0 += kTile) {
      const Tile<T, false> tile(p, at, t0);
      if (p.checkpoints) store_history(checkpoint(p, at.b, t0) + at.c, p.channels, h);
      WKV_UNROLL for (int j = 0; j < kTile; ++j) {
        if (j >= tile.length) continue;
        h = cleared_if(tile.reset(j), h);
        const Step s = step(h, w, u, tile.k[j], tile.v[j]);
        ((T*)p.y)[at.offset(p, t0 + j)] = T(output(s, tile.v[j]));
      }
    }
    if (at.end == p.steps) write_last_history(p, at.b, at.c, h);
  }
};

// The adjoint before a span is `own` plus `carry` times the adjoint after it.
template <class T>
struct SummariseAdjoint {
  WKV_INLINE static void run(const Problem& p, int64_t thread) {
    const Place at(p, thread);
    const float w = decay_rate(p.time_decay[at.c]), u = p.time_first[at.c];
    History h = load_history(checkpoint(p, at.b, at.begin) + at.c, p.channels);
    Adjoint own{0.f, 0.f};
    float carry = h.den;
    bool has_reset = false;
    for (int64_t t0 = at.begin; t0 < at.end && !has_reset; t0 += kTile) {
      const Tile<T, true> tile(p, at, t0);
      WKV_UNROLL for (int j = 0; j < kTile; ++j) {
        has_reset |= tile.reset(j);
        if (j >= tile.length || has_reset) continue;
        const Step s = step(h, w, u, tile.k[j], tile.v[j]);
        const Adjoint part = own_adjoint(s, tile.v[j], tile.grad_y[j]) * carry;
        own = {own.num + part.num, own.den + part.den};
        carry *= s.update.past;
      }
    }
    float* summary = scratch(p, at.b, at.span, at.c);
    summary[0] = own.num, summary[p.channels] = own.den;
    summary[2 * p.channels] = carry / h.den, summary[3 * p.channels] = has_reset;
  }
};

struct ScanAdjoint {
  WKV_INLINE static void run(const Problem& p, int64_t thread) {
    const int64_t b = thread / p.channels, c = thread % p.channels;
    Adjoint g = last_adjoint(p, b, c);
    scan(p, b, c, true, [&](const float* summary, float* entering) {
      entering[0] = g.num, entering[p.channels] = g.den;
      g = cleared_if(summary[3] != 0.f, g * summary[2]);
      g = {g.num + summary[0], g.den + summary[1]};
    });
  }
};

template <class T>
struct WalkBackward {
  WKV_INLINE static void run(const Problem& p, int64_t thread) {
    const Place at(p, thread);
    const float w = decay_rate(p.time_decay[at.c]), u = p.time_first[at.c];
    const float* entering = p.spans > 1 ? scratch(p, at.b, at.span, at.c) : nullptr;
    Adjoint g = entering ? Adjoint{entering[0], entering[p.channels]} : last_adjoint(p, at.b, at.c);
    float grad_w = 0.f, grad_u = 0.f;
    for (int64_t t0 = (at.end - 1) / kTile * kTile; t0 >= at.begin; t0 -= kTile) {
      History h = load_history(checkpoint(p, at.b, t0) + at.c, p.channels);
      const Tile<T, true> tile(p, at, t0);
      Step steps[kTile] = {};
      WKV_UNROLL for (int j = 0; j < kTile; ++j) {
        if (j >= tile.length) continue;
        h = cleared_if(tile.reset(j), h);
        steps[j] = step(h, w, u, tile.k[j], tile.v[j]);
      }
      g = g * reciprocal(h.den);
      WKV_UNROLL for (int j = kTile - 1; j >= 0; --j) {
        if (j >= tile.length) continue;
        const Grads grads = retreat(g, steps[j], tile.v[j], tile.grad_y[j]);
        g = cleared_if(tile.reset(j), g);
        const int64_t offset = at.offset(p, t0 + j);
        ((T*)p.grad_k)[offset] = T(grads.k), ((T*)p.grad_v)[offset] = T(grads.v);
        grad_w += grads.w, grad_u += grads.u;
      }
      g = g * steps[0].den;
    }
    write_grad_time(p, at.b, at.span, at.c, grad_w, grad_u);
    if (at.span == 0) write_grad_state(p, at.b, at.c, g);
  }
};

template <class Kernel>
WKV_INLINE void run_thread(const Problem& p, int64_t threads, int64_t block, int lane) {
  const int64_t thread = block * kBlock + lane;
  if (thread < threads) Kernel::run(p, thread);
}

// `launch(Kernel, blocks, threads)` calls `run_thread` over a grid, and returns null or an error.
template <class T, class Launch>
const char* launch_all(const Problem& p, Launch launch) {
  const char* error = nullptr;
  const auto then = [&](auto kernel, int64_t threads) {
    if (!error) error = launch(kernel, ceil_div(threads, kBlock), threads);
  };
  const auto passes = [&](auto summarise, auto scan, auto walk) {
    if (p.spans > 1) {
      then(summarise, p.batch * p.spans * p.channels);
      then(scan, p.batch * p.channels);
    }
    then(walk, p.batch * p.spans * p.channels);
    return error;
  };
  return p.grad_y ? passes(SummariseAdjoint<T>(), ScanAdjoint(), WalkBackward<T>())
                  : passes(SummariseHistory<T>(), ScanHistory(), WalkForward<T>());
}
