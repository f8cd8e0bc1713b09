// One slice of a linear layer with fixed-point weights.
//
// Each row of inputs becomes 16-bit integers with a step of its own. The sums are exact, so they
// are the same in any batch and on any instruction set.
#pragma once

#include "slice.h"

namespace kvrelay {
namespace {

// Writes whole vectors, so an odd `n` ends in a zero. A row that is not finite gets a NaN step.
float quantize(const float* x, Index n, float most_norm, Pair* out) {
  Vec peaks = splat(1e-30f);
  for (Index i = 0; i < n; i += kLanes) peaks = max((Vec)((Bits)load(x + i, n - i) & 0x7fffffff), peaks);
  const float peak = max_of_lanes(peaks)[0], shrink = 1 / peak;
  Sum16 squares = {};  // of x / peak, which can neither overflow nor vanish
  for (Index i = 0; i < n; i += 16) {
    UNROLL for (int p = 0; p < Sum16::kParts; ++p) {
      const Vec v = load(x + i + p * kLanes, n - i - p * kLanes) * shrink;
      squares.part[p] += v * v;
    }
  }
  const float step = peak * greater(1 / 32767.f, __builtin_sqrtf(squares.total()) / most_norm);
  constexpr float kRounder = 0x1.8p23f;  // leaves round(v) in a float's low bits
  for (Index i = 0; i < n; i += kLanes) {
    const Vec rounded = load(x + i, n - i) * (1 / step) + kRounder;
    store(out + i / 2, __builtin_convertvector((Bits)rounded, Halves));
  }
  return step;
}

// A tile covers one band, or two where a vector is as wide as a band.
constexpr int kFixedColumns = kLanes < kBand ? kBand : kPanel, kFixedVecs = kFixedColumns / kLanes;

template <class Weight> struct Bands {
  const char* start;
  Index band_bytes;

  INLINE const char* band(int i) const { return start + i * kLanes / kBand * band_bytes; }
  INLINE Vec steps(int i) const { return load(band(i) + i * kLanes % kBand * sizeof(float)); }

  INLINE Pairs operator()(Index pair, int i) const {
    const Index at = pair * kBand + i * kLanes % kBand;
    const char* weights = band(i) + kBand * sizeof(float) + at * 2 * sizeof(Weight);
    if constexpr (sizeof(Weight) == 1) return widen(load<BytePairs>(weights));
    return load<Pairs>(weights);
  }
};

// Multiplies kFixedColumns columns. With Widen, int8 weights are widened once, and not in each tile.
template <class Weight, bool Widen> void multiply_bands(const LinearSlice& slice, Index column, float* scratch) {
  const Index pairs = (slice.depth + 1) / 2;
  const Index band_bytes = kBand * (sizeof(float) + pairs * 2 * sizeof(Weight));
  const Index bytes = kFixedColumns / kBand * band_bytes;
  const Bands<Weight> bands{static_cast<const char*>(slice.panels) + column / kBand * band_bytes, band_bytes};

  constexpr int kStreams = 4 * kFixedColumns * 2 * sizeof(Weight) / 64;
  const int tiles = count_tiles<kFixedVecs>(slice.rows);
  const Index pace = (64 + tiles - 1) / tiles;
  Lookahead<kStreams> ahead{bands.start + bytes, bytes / kStreams, pace};

  const auto widened = [=](Index pair, int i) { return load<Pairs>(scratch + pair * kFixedColumns + i * kLanes); };
  for (Index pair = 0; Widen && pair < pairs; ++pair) {
    UNROLL for (int i = 0; i < kFixedVecs; ++i) store(scratch + pair * kFixedColumns + i * kLanes, bands(pair, i));
  }
  for_each_tile<kFixedVecs>(slice.rows, [&](int first_row, int rows) {
    const Destination<kFixedVecs, kLanes> destination(slice, first_row, rows, column);
    const auto finish = [=, steps = slice.x->steps + first_row](int r, int i, Ints sum) {
      destination(r, i, __builtin_convertvector(sum, Vec) * bands.steps(i) * steps[r]);
    };
    const Pair* x = slice.x->pairs[first_row];
    if constexpr (Widen) {
      tile<kPairStride, kFixedVecs>(x, rows, pairs, widened, ahead, finish);
    } else {
      tile<kPairStride, kFixedVecs>(x, rows, pairs, bands, ahead, finish);
    }
    ahead.at += pairs / 4 * pace;
  });
}

template <class Weight> void multiply_fixed(const LinearSlice& slice, Index panel, Index end, float* scratch) {
  constexpr bool kNarrow = sizeof(Weight) == 1;
  const bool widen = count_tiles<kFixedVecs>(slice.rows) > 3;
  for (Index column = panel * kPanel; column < end * kPanel; column += kFixedColumns) {
    (widen ? multiply_bands<Weight, kNarrow> : multiply_bands<Weight, false>)(slice, column, scratch);
  }
}

}  // namespace
}  // namespace kvrelay
