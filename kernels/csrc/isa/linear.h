// One slice of a linear layer, over a run of its packed panels.
#pragma once

#include "tile.h"

namespace kvrelay {
namespace {

constexpr Index kPrefetchBytes = 4096;

template <class Row> void multiply_panel(const LinearSlice& slice, Index panel) {
  const Row* weights = static_cast<const Row*>(slice.panels) + panel * slice.depth;

  // Every tile passes over the panel. If there is one pass, it prefetches just ahead of itself.
  // Several passes share the next panel between them, which keeps memory busy all the time.
  const Index passes = count_tiles(slice.rows) * (kHalfPanel / kLanes);
  const Index pace = (sizeof(Row) + passes - 1) / passes;
  const char* ahead = passes == 1 ? reinterpret_cast<const char*>(weights) + kPrefetchBytes
                                  : reinterpret_cast<const char*>(weights + slice.depth);

  for_each_tile(slice.rows, [&](int first_row, int rows) {
    for (int c = 0; c < kHalfPanel; c += kLanes, ahead += pace * slice.depth) {
      const Index column = panel * kPanel + c, stride = slice.columns, left = stride - column;
      float* out = slice.out + first_row * stride + column;
      for (int r = 0; r < rows; ++r) {
        prefetch(out + r * stride);
        prefetch(out + r * stride + kHalfPanel);
      }
      // What the sums are added to: the earlier slices' sums, the bias, or nothing.
      const float* base = !slice.first ? out : slice.bias ? slice.bias + column : nullptr;
      const Index base_stride = slice.first ? 0 : stride;
      tile<kSliceStride>(
          slice.x + first_row * kSliceStride, rows, slice.depth,
          [=](Index k) {
            prefetch(ahead + k * pace);
            if (sizeof(Row) > 64) prefetch(ahead + k * pace + 64);
            return weights[k].strip(c);
          },
          [=](int r, Strip sum) {
            if (base) {
              sum.low += load(base + r * base_stride, left);
              sum.high += load(base + r * base_stride + kHalfPanel, left - kHalfPanel);
            }
            store(out + r * stride, sum.low, left);
            store(out + r * stride + kHalfPanel, sum.high, left - kHalfPanel);
          });
    }
  });
}

void linear(const LinearSlice& slice, Index first_panel, Index end_panel) {
  for (Index panel = first_panel; panel < end_panel; ++panel) {
    switch (slice.type) {
      case WeightType::bfloat16: multiply_panel<BFloat16Row>(slice, panel); break;
      case WeightType::float16: multiply_panel<Float16Row>(slice, panel); break;
      case WeightType::float32: multiply_panel<Float32Row>(slice, panel); break;
    }
  }
}

}  // namespace
}  // namespace kvrelay
