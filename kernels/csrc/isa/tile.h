// The one inner loop behind every product: the linear layers, Q times K, and scores times V.
#pragma once

#include "simd.h"

namespace kvrelay {
namespace {

// A strip of a panel: kLanes columns from some column c, and as many from column c + kHalfPanel.
constexpr int kHalfPanel = kPanel / 2;
struct Strip {
  Vec low, high;
};

// Calls finish(r, the sum over k of x[r][k] * operand(k)) for each of `rows` rows.
//
// Each sum has a lane to itself and runs over k in order. That is all that batch invariance takes.
template <int Stride, int Rows = kTileRows, class Operand, class Finish>
__attribute__((noinline)) void tile(const float* x, int rows, Index depth, Operand operand,
                                    Finish finish) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return tile<Stride, Rows - 1>(x, rows, depth, operand, finish);
  }
  Vec low[Rows], high[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) low[r] = high[r] = Vec{};
  for (Index k = 0; k < depth; ++k) {
    const Strip strip = operand(k);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(x[r * Stride + k]);
      low[r] = fma(factor, strip.low, low[r]);
      high[r] = fma(factor, strip.high, high[r]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) finish(r, Strip{low[r], high[r]});
}

INLINE int count_tiles(int rows) { return (rows + kTileRows - 1) / kTileRows; }

// Calls visit(first row, rows) for tiles of nearly equal height: 16 rows are 8 + 8, not 12 + 4.
template <class Visit> INLINE void for_each_tile(int rows, Visit visit) {
  const int tiles = count_tiles(rows), height = rows / tiles, taller = rows % tiles;
  for (int t = 0; t < tiles; ++t) visit(t * height + lesser(t, taller), height + (t < taller));
}

// One row of a panel. `strip(c)` widens the strip that starts at column c.
struct Float32Row {
  float column[kPanel];
  INLINE Strip strip(int c) const { return {load(column + c), load(column + c + kHalfPanel)}; }
};

struct Float16Row {
  Half column[kPanel];
  INLINE Strip strip(int c) const {
    return {widen(load<Halves>(column + c)), widen(load<Halves>(column + c + kHalfPanel))};
  }
};

// Word c holds columns c and c + kHalfPanel, so that a shift and a mask widen them both.
struct BFloat16Row {
  uint32_t word[kHalfPanel];
  INLINE Strip strip(int c) const {
    const Bits words = load<Bits>(word + c);
    return {(Vec)(words << 16), (Vec)(words & 0xffff0000)};
  }
};

}  // namespace
}  // namespace kvrelay
