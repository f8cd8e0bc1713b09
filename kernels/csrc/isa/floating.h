// One slice of a linear layer with floating-point weights, over a run of its packed panels.
#pragma once

#include "slice.h"

namespace kvrelay {
namespace {

constexpr int kHalfPanel = kPanel / 2;

// From this many rows on, it pays to widen the weights once, and not in each tile.
constexpr int kWidenFromRows = 64;

// One row of a panel. get(c, half) widens kLanes columns from column c + half * kHalfPanel on.
struct Float32Row {
  float column[kPanel];
  INLINE Vec get(int c, int half) const { return load(column + c + half * kHalfPanel); }
};

struct Float16Row {
  Half column[kPanel];
  INLINE Vec get(int c, int half) const { return widen(load<Halves>(column + c + half * kHalfPanel)); }
};

// Word c holds columns c and c + kHalfPanel, so that a shift or a mask widens either.
struct BFloat16Row {
  uint32_t word[kHalfPanel];
  INLINE Vec get(int c, int half) const {
    const Bits words = load<Bits>(word + c);
    return (Vec)(half ? words & 0xffff0000 : words << 16);
  }
};

// Multiplies Vecs / 2 panels. Vector i of a tile covers half i % 2 of panel i / 2.
template <class Row, int Vecs, bool Widen>
void multiply(const LinearSlice& slice, Index panel, float* scratch) {
  const Index depth = slice.depth;
  const Row* weights = static_cast<const Row*>(slice.weights) + panel * depth;

  // The passes over these panels share the prefetching of the next, so that memory is never idle.
  constexpr int kStreams = Widen ? 2 : sizeof(Row) / 16;
  const Index stream_bytes = Vecs / 2 * depth * sizeof(Row) / kStreams;
  const Index passes = count_tiles<kSums / Vecs>(slice.rows) * (kHalfPanel / kLanes);
  const Index pace = (4 * Vecs / 2 * sizeof(Row) / kStreams + passes - 1) / passes;
  Lookahead<kStreams> ahead{reinterpret_cast<const char*>(weights + Vecs / 2 * depth), stream_bytes,
                            pace};

  for (int c = 0; c < kHalfPanel; c += kLanes) {
    const auto packed = [=](Index k, int i) { return weights[i / 2 * depth + k].get(c, i % 2); };
    if constexpr (Widen) {
      for (Index k = 0; k < depth; ++k) {
        UNROLL for (int i = 0; i < Vecs; ++i) store(scratch + k * kStrip + i * kLanes, packed(k, i));
      }
    }
    for_each_tile<kSums / Vecs>(slice.rows, [&](int first_row, int rows) {
      const float* x = slice.x->floats[first_row];
      const Destination<Vecs, kHalfPanel> finish(slice, first_row, rows, panel * kPanel + c);
      if constexpr (Widen) {
        tile<kSliceStride, Vecs>(x, rows, depth, WidenedStrip{scratch}, ahead, finish);
      } else {
        tile<kSliceStride, Vecs>(x, rows, depth, packed, ahead, finish);
      }
      ahead.at += depth / 4 * pace;
    });
  }
}

template <class Row> void multiply_floats(const LinearSlice& slice, Index panel, Index end, float* scratch) {
  if (slice.rows >= kWidenFromRows) {
    for (; panel + kStripVecs / 2 <= end; panel += kStripVecs / 2) {
      multiply<Row, kStripVecs, true>(slice, panel, scratch);
    }
  }
  for (; panel < end; ++panel) multiply<Row, 2, false>(slice, panel, scratch);
}

}  // namespace
}  // namespace kvrelay
