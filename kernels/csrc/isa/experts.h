// The parts of a mixture of experts that work on one row.
#pragma once

#include "simd.h"

namespace kvrelay {
namespace {

INLINE Vec sigmoid(Vec x) {
  const Vec e = exp2((Vec)((Bits)x | 0x80000000) * kLog2E);  // exp(-|x|) cannot overflow
  return (x < 0 ? e : splat(1.f)) / (1.f + e);
}

// Chooses the highest scores, highest first, and the lower index among equals. Overwrites `scores`.
void route(float* scores, int experts, int chosen, bool normalized, Choice* choices) {
  int count = 0;
  for (int expert = 0; expert < experts; ++expert) {
    int at = count;
    for (; at > 0 && scores[expert] > scores[choices[at - 1].expert]; --at) {
      if (at < chosen) choices[at] = choices[at - 1];
    }
    if (at < chosen) choices[at].expert = expert;
    count += count < chosen;
  }
  const float highest = scores[choices[0].expert];
  for (int i = 0; i < experts; i += kLanes) {
    store(scores + i, exp2((load(scores + i, experts - i) - highest) * kLog2E), experts - i);
  }
  float total = 0;
  for (int i = 0; i < (normalized ? chosen : experts); ++i) total += scores[normalized ? choices[i].expert : i];
  for (int i = 0; i < chosen; ++i) choices[i].weight = scores[choices[i].expert] / total;
}

// Written so that a NaN passes through each clamp.
void clamped_swiglu(const float* gate, const float* up, float limit, float* out, Index n) {
  const Vec most = splat(limit);
  for (Index i = 0; i < n; i += kLanes) {
    Vec g = load(gate + i, n - i), u = load(up + i, n - i);
    g = g > most ? most : g;
    u = u > most ? most : u < -most ? -most : u;
    store(out + i, g * sigmoid(1.702f * g) * (u + 1.f), n - i);
  }
}

void add_scaled(float* x, const float* delta, float factor, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    store(x + i, fma(load(delta + i, n - i), splat(factor), load(x + i, n - i)), n - i);
  }
}

void add_gated(float* x, const float* delta, float score, Index n) {
  add_scaled(x, delta, sigmoid(splat(score))[0], n);
}

}  // namespace
}  // namespace kvrelay
