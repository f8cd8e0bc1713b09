// Gated DeltaNet, one token at a time, so that a prompt and a stream round alike.
#pragma once

#include "experts.h"
#include "rowwise.h"

namespace kvrelay {
namespace {

void sigmoid_mul(float* x, const float* gates, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    store(x + i, load(x + i, n - i) * sigmoid(load(gates + i, n - i)), n - i);
  }
}

// out = silu(the convolution) for `n` channels, and `x` joins their history, oldest first.
void convolve(const DeltaHead& head, const float* x, const float* weights, float* history, float* out,
              Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    Vec sum = {};
    for (int tap = 0; tap < head.taps; ++tap) {
      const bool newest = tap == head.taps - 1;
      const Vec input = load((newest ? x : history + tap * head.own_channels) + i, n - i);
      sum = fma(input, load(weights + tap * head.channels + i, n - i), sum);
      if (tap) store(history + (tap - 1) * head.own_channels + i, input, n - i);
    }
    store(out + i, sum * sigmoid(sum), n - i);
  }
}

void normalize(float* x, float length, Index n) {
  scale(x, length / __builtin_sqrtf(sum_of_squares(x, n) + 1e-6f), n);
}

// The delta rule for `Vecs` vectors of a matrix's columns, or for its last `n` columns if those are
// less than one vector. Columns never mix, so the width shows in no result.
template <int Vecs>
INLINE void update_columns(const DeltaHead& head, const float* q, const float* k, const float* v,
                           Vec decay, Vec rate, float* matrix, float* out, Index n) {
  const int rows = head.key_dim, stride = head.value_dim;
  const Index lanes = Vecs == 1 ? n : kLanes;
  Vec change[Vecs] = {}, read[Vecs] = {};
  for (int row = 0; row < rows; ++row) {
    UNROLL for (int i = 0; i < Vecs; ++i) {
      change[i] = fma(load(matrix + row * stride + i * kLanes, lanes), splat(k[row]), change[i]);
    }
  }
  UNROLL for (int i = 0; i < Vecs; ++i) change[i] = (load(v + i * kLanes, lanes) - decay * change[i]) * rate;
  for (int row = 0; row < rows; ++row) {
    const Vec key = splat(k[row]), query = splat(q[row]);
    UNROLL for (int i = 0; i < Vecs; ++i) {
      float* at = matrix + row * stride + i * kLanes;
      const Vec updated = fma(key, change[i], decay * load(at, lanes));
      store(at, updated, lanes);
      read[i] = fma(updated, query, read[i]);
    }
  }
  UNROLL for (int i = 0; i < Vecs; ++i) store(out + i * kLanes, read[i], lanes);
}

void delta_step(const DeltaHead& head, const float* qkvz, const float* decays, const float* rates,
                float* state, float* convolved, float* out) {
  constexpr int kVecs = 4;
  const int dk = head.key_dim, dv = head.value_dim, width = head.values * dv;
  float *history = state + Index{width} * dk, *q = convolved, *k = q + dk, *v = k + dk;
  convolve(head, qkvz + head.q, head.conv + head.q, history, q, dk);
  convolve(head, qkvz + head.k, head.conv + head.k, history + dk, k, dk);
  convolve(head, qkvz + head.v, head.conv + head.v, history + 2 * dk, v, width);
  normalize(q, 1 / __builtin_sqrtf(dk), dk);
  normalize(k, 1, dk);
  for (int value = 0; value < head.values; ++value, v += dv, out += dv, state += Index{dk} * dv) {
    const Vec decay = splat(decays[value]), rate = sigmoid(splat(rates[value]));
    int at = 0;
    for (; at + kVecs * kLanes <= dv; at += kVecs * kLanes) {
      update_columns<kVecs>(head, q, k, v + at, decay, rate, state + at, out + at, 0);
    }
    for (; at < dv; at += kLanes) {
      update_columns<1>(head, q, k, v + at, decay, rate, state + at, out + at, dv - at);
    }
    rms_norm(out, head.norm, head.eps, out, dv);
    silu_mul(qkvz + head.z + value * dv, out, out, dv);
  }
}

}  // namespace
}  // namespace kvrelay
