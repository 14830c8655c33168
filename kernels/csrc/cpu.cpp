// WKV on the CPU. A task is a slab of neighbouring channels of one sequence. It walks time a row at
// a time, so memory is read in order and the lanes of a vector never wait for one another.
#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "ends.h"

namespace {

constexpr int kSlab = 1024;  // channels; whole rows prefetch best, and a tile of these fits L2
constexpr int kLine = 16;    // floats in a cache line, which two threads should not share
constexpr int kRow = kSlab + kLine;  // rows a power of two apart would share cache sets

// The body is a function because GCC does not vectorise structs declared in an `omp simd` loop.
template <class Lane>
WKV_INLINE void for_lanes(int n, Lane lane) {
#pragma omp simd
  for (int i = 0; i < n; ++i) lane(i);
}

template <class T>
class alignas(64) Slab {
 public:
  explicit Slab(bool mild) : mild(mild) {}

  __attribute__((flatten)) void forward(const Problem& p, int64_t b, int64_t c0, int n) {
    load_parameters(p, c0, n);
    for (int i = 0; i < n; ++i) store_history(history + i, kRow, first_history(p, b, c0 + i));
    for (int64_t t = 0; t < p.steps; ++t) {
      if (p.checkpoints && t % kTile == 0) {
        copy_rows(history, kRow, checkpoint(p, b, t) + c0, p.channels, n);
      }
      if (is_reset(p, b, t)) clear_history(n);
      const int64_t at = (b * p.steps + t) * p.channels + c0;
      const T *k = (const T*)p.k + at, *v = (const T*)p.v + at;
      T* y = (T*)p.y + at;
      step_row(k, v, n, [&](int i, Step s) { y[i] = T(output(s, float(v[i]))); });
    }
    for (int i = 0; i < n; ++i) write_last_history(p, b, c0 + i, load_history(history + i, kRow));
  }

  __attribute__((flatten)) void backward(const Problem& p, int64_t b, int64_t c0, int n) {
    load_parameters(p, c0, n);
    for (int i = 0; i < n; ++i) {
      set_adjoint(i, last_adjoint(p, b, c0 + i));
      grad_w[i] = grad_u[i] = 0.f;
    }
    for (int64_t t0 = (p.steps - 1) / kTile * kTile; t0 >= 0; t0 -= kTile) {
      backward_tile(p, b, t0, c0, n);
    }
    for (int i = 0; i < n; ++i) {
      write_grad_state(p, b, c0 + i, adjoint(i));
      write_grad_time(p, b, 0, c0 + i, grad_w[i], grad_u[i]);
    }
  }

 private:
  void backward_tile(const Problem& p, int64_t b, int64_t t0, int64_t c0, int n) {
    const int length = std::min<int64_t>(kTile, p.steps - t0);
    const float* saved = checkpoint(p, b, t0) + c0;
    copy_rows(saved, p.channels, history, kRow, n);
    for (int j = 0; j < length; ++j) {
      if (is_reset(p, b, t0 + j)) clear_history(n);
      const int64_t at = (b * p.steps + t0 + j) * p.channels + c0;
      const T *k = (const T*)p.k + at, *v = (const T*)p.v + at;
      step_row(k, v, n, [&row = steps[j]](int i, Step s) {
        row[0][i] = s.num, row[1][i] = s.den, row[2][i] = s.out.past, row[3][i] = s.out.fresh;
        row[4][i] = s.update.past, row[5][i] = s.update.fresh;
      });
    }
    for (int i = 0; i < n; ++i) set_adjoint(i, adjoint(i) * reciprocal(history[kRow + i]));
    for (int j = length - 1; j >= 0; --j) {
      const int64_t at = (b * p.steps + t0 + j) * p.channels + c0;
      const T *v = (const T*)p.v + at, *grad_y = (const T*)p.grad_y + at;
      T *grad_k = (T*)p.grad_k + at, *grad_v = (T*)p.grad_v + at;
      for_lanes(n, [&, &row = steps[j]](int i) {
        const Step s{row[0][i], row[1][i], {row[2][i], row[3][i]}, {row[4][i], row[5][i]}};
        Adjoint g = adjoint(i);
        const Grads grads = retreat(g, s, float(v[i]), float(grad_y[i]));
        set_adjoint(i, g);
        grad_k[i] = T(grads.k), grad_v[i] = T(grads.v);
        grad_w[i] += grads.w, grad_u[i] += grads.u;
      });
      if (is_reset(p, b, t0 + j)) {
        for (int i = 0; i < n; ++i) set_adjoint(i, {0.f, 0.f});
      }
    }
    for (int i = 0; i < n; ++i) set_adjoint(i, adjoint(i) * steps[0][1][i]);
  }

  template <class Use>
  WKV_INLINE void step_row(const T* k, const T* v, int n, Use use) {
    const auto row = [&](auto take_step) {
      for_lanes(n, [&](int i) {
        History h = load_history(history + i, kRow);
        use(i, take_step(h, i, float(k[i]), float(v[i])));
        store_history(history + i, kRow, h);
      });
    };
    if (mild) {
      row([&](History& h, int i, float key, float value) {
        return mild_step(h, w[i], boost[i], key, value);
      });
    } else {
      row([&](History& h, int i, float key, float value) {
        return step(h, w[i], u[i], key, value);
      });
    }
  }

  void load_parameters(const Problem& p, int64_t c0, int n) {
    if (c0 == loaded) return;
    for (int i = 0; i < n; ++i) {
      w[i] = decay_rate(p.time_decay[c0 + i]), u[i] = p.time_first[c0 + i];
      boost[i] = exp(double{u[i]} - w[i]);
    }
    loaded = c0;
  }

  void clear_history(int n) {
    for (int i = 0; i < n; ++i) store_history(history + i, kRow, empty_history());
  }

  static void copy_rows(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                        int n) {
    for (int row = 0; row < 3; ++row)
      std::copy_n(from + row * from_stride, n, to + row * to_stride);
  }

  WKV_INLINE Adjoint adjoint(int i) const { return {grad_num[i], grad_den[i]}; }
  WKV_INLINE void set_adjoint(int i, Adjoint g) { grad_num[i] = g.num, grad_den[i] = g.den; }

  float w[kRow], u[kRow], boost[kRow], history[3 * kRow];
  float grad_num[kRow], grad_den[kRow], grad_w[kRow], grad_u[kRow];
  float steps[kTile][6][kRow];
  const bool mild;
  int64_t loaded = -1;  // the first channel of `w` and `u`
};

// Slabs are as wide as will still give every thread an even share.
int64_t slab_width(const Problem& p) {
  int64_t slabs = ceil_div(p.channels, kSlab);
  while (p.batch * slabs % p.threads && p.batch * slabs < 4 * p.threads) ++slabs;
  return ceil_div(ceil_div(p.channels, slabs), kLine) * kLine;
}

// Decided for all channels at once, so that no result depends on how threads divide them.
bool is_mild(const Problem& p) {
  for (int64_t c = 0; c < p.channels; ++c) {
    if (!(fabsf(p.time_first[c] - decay_rate(p.time_decay[c])) <= kMild)) return false;
  }
  return true;
}

// A large output is fresh memory, and faulting it in by small pages costs half as much as the
// maths.
void prefer_huge_pages(void* array, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHuge = 2 << 20;
  const int64_t skip = -uintptr_t(array) % kHuge, whole = (bytes - skip) / kHuge * kHuge;
  if (array && whole > 0) madvise((char*)array + skip, whole, MADV_HUGEPAGE);
#endif
}

template <class T>
void run(const Problem& p, bool backward) {
  const int64_t lanes = p.batch * p.channels;
  for (void* array : {p.y, p.grad_k, p.grad_v})
    prefer_huge_pages(array, lanes * p.steps * sizeof(T));
  if (!backward)
    prefer_huge_pages(p.checkpoints, lanes * ceil_div(p.steps, kTile) * 3 * sizeof(float));

  const int64_t width = slab_width(p), tasks = p.batch * ceil_div(p.channels, width);
  const bool mild = is_mild(p);
#pragma omp parallel num_threads(p.threads) if (lanes * p.steps > 16384)
  {
    const std::unique_ptr<Slab<T>> slab(new Slab<T>(mild));
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tasks; ++task) {
      const int64_t b = task % p.batch, c0 = task / p.batch * width;
      const int n = std::min(width, p.channels - c0);
      backward ? slab->backward(p, b, c0, n) : slab->forward(p, b, c0, n);
    }
  }
}

}  // namespace

// Returns null, or what went wrong.
extern "C" const char* wkv(const Problem* p) {
  switch (p->dtype) {
    case kFloat32: return run<float>(*p, p->grad_y), nullptr;
    case kBfloat16: return run<Bfloat16>(*p, p->grad_y), nullptr;
    default: return "the CPU kernel takes fp32 or bf16";
  }
}
