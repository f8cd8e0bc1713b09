// The kernels that work on one row at a time.
#pragma once

#include "simd.h"

namespace kvrelay {
namespace {

void add(float* x, const float* delta, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    store(x + i, load(x + i, n - i) + load(delta + i, n - i), n - i);
  }
}

void scale(float* x, float factor, Index n) {
  for (Index i = 0; i < n; i += kLanes) store(x + i, load(x + i, n - i) * factor, n - i);
}

INLINE float sum_of_squares(const float* x, Index n) {
  Sum16 squares = {};
  for (Index i = 0; i < n; i += 16) {
    UNROLL for (int p = 0; p < Sum16::kParts; ++p) {
      const Vec v = load(x + i + p * kLanes, n - i - p * kLanes);
      squares.part[p] = fma(v, v, squares.part[p]);
    }
  }
  return squares.total();
}

void rms_norm(const float* x, const float* weight, float eps, float* out, Index n) {
  const float scale = 1.f / __builtin_sqrtf(sum_of_squares(x, n) / n + eps);
  for (Index i = 0; i < n; i += kLanes) {
    store(out + i, load(x + i, n - i) * scale * load(weight + i, n - i), n - i);
  }
}

void silu_mul(const float* gate, const float* up, float* out, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    const Vec g = load(gate + i, n - i);
    const Vec e = exp2((Vec)((Bits)g | 0x80000000) * kLog2E);  // exp(-|g|) cannot overflow
    store(out + i, (g < 0 ? g * e : g) / (1.f + e) * load(up + i, n - i), n - i);
  }
}

// GELU's tanh form is also the gate times a sigmoid, since (1 + tanh(z)) / 2 is the sigmoid of 2z.
void gelu_mul(const float* gate, const float* up, float* out, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    const Vec g = load(gate + i, n - i);
    const Vec logit = g * fma(g * g, splat(0.0713548163f), splat(1.5957691216f));
    const Vec e = exp2((Vec)((Bits)logit | 0x80000000) * kLog2E);
    store(out + i, (g < 0 ? g * e : g) / (1.f + e) * load(up + i, n - i), n - i);
  }
}

// Turns the pairs (x[i], x[i + half]). `cos_sin` is the cosines, then the sines. `out` may be `x`.
void rotate(const float* x, const float* cos_sin, float* out, int dims) {
  const int half = dims / 2;
  for (int i = 0; i < half; i += kLanes) {
    const Vec a = load(x + i, half - i), b = load(x + half + i, half - i);
    const Vec cos = load(cos_sin + i, half - i), sin = load(cos_sin + half + i, half - i);
    store(out + i, a * cos - b * sin, half - i);
    store(out + half + i, b * cos + a * sin, half - i);
  }
}

// A NaN in a value is moved to its key. Attention drops a masked key but multiplies a masked value
// by zero, so a NaN left there would reach earlier tokens, whose blocks other requests may share.
void store_kv(const float* k, const float* v, const HeadCache& cache, int position) {
  const int n = cache.head_dim, size = cache.block_size, slot = position % size;
  Half* keys = cache.base + cache.table[position / size] * cache.block_stride;
  Half* values = keys + size * n;
  Half key[kMaxHeadDim];
  for (int i = 0; i < n; i += kLanes) {
    const Vec value = load(v + i, n - i);
    store(key + i, narrow(value == value ? load(k + i, n - i) : value));
    store(values + slot * n + i, narrow(value == value ? value : Vec{}), n - i);
  }
  for (int i = 0; i < n; ++i) keys[i * size + slot] = key[i];
}

INLINE void widen_run(const Half* halves, float* out, Index n) {
  for (Index i = 0; i < n; i += kLanes) store(out + i, widen(load<Halves>(halves + i, n - i)), n - i);
}

}  // namespace
}  // namespace kvrelay
