// The one inner loop behind every product: the linear layers, Q times K, and weights times V.
#pragma once

#include <type_traits>

#include "simd.h"

namespace kvrelay {
namespace {

// Calls finish(r, i, the sum over k of x[r][k] * operand(k, i)) for `rows` rows and Vecs vectors.
// At every fourth k it calls prefetcher(k / 4), which spreads memory traffic among the arithmetic.
//
// Each sum has a lane to itself and runs over k in order. That is all that batch invariance takes.
template <int Stride, int Vecs, int Rows = kSums / Vecs, class Input, class Operand, class Prefetch,
          class Finish>
__attribute__((noinline)) void tile(const Input* x, int rows, Index depth, Operand operand,
                                    Prefetch prefetcher, Finish finish) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return tile<Stride, Vecs, Rows - 1>(x, rows, depth, operand, prefetcher, finish);
  }
  using Sum = std::conditional_t<std::is_same_v<Input, Pair>, Ints, Vec>;
  Sum sums[Rows][Vecs];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int i = 0; i < Vecs; ++i) sums[r][i] = Sum{};
  }
  const auto step = [&](Index k) __attribute__((always_inline)) {
    // The tile's shorter side stays in registers, and the longer one passes through a single one.
    decltype(splat(*x)) factors[Rows], operands[Vecs];
    if constexpr (Rows < Vecs) {
      UNROLL for (int r = 0; r < Rows; ++r) factors[r] = splat(x[r * Stride + k]);
      UNROLL for (int i = 0; i < Vecs; ++i) {
        operands[i] = operand(k, i);
        UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][i] = fma(factors[r], operands[i], sums[r][i]);
          keep_in_register(sums[r][i]);
        }
      }
    } else {
      UNROLL for (int i = 0; i < Vecs; ++i) operands[i] = operand(k, i);
      UNROLL for (int r = 0; r < Rows; ++r) {
        factors[r] = splat(x[r * Stride + k]);
        UNROLL for (int i = 0; i < Vecs; ++i) sums[r][i] = fma(factors[r], operands[i], sums[r][i]);
      }
    }
  };
  for (Index quad = 0; quad < depth / 4; ++quad) {
    prefetcher(quad);
    UNROLL for (int k = 0; k < 4; ++k) step(4 * quad + k);
  }
  _Pragma("GCC unroll 1") for (Index k = depth / 4 * 4; k < depth; ++k) step(k);
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int i = 0; i < Vecs; ++i) finish(r, i, sums[r][i]);
  }
}

template <int MostRows> INLINE int count_tiles(int rows) { return (rows - 1) / MostRows + 1; }

// Calls visit(first row, rows) for tiles of nearly equal height: 16 rows are 8 + 8, not 12 + 4.
template <int MostRows, class Visit> INLINE void for_each_tile(int rows, Visit visit) {
  const int tiles = count_tiles<MostRows>(rows), height = rows / tiles, taller = rows % tiles;
  for (int t = 0; t < tiles; ++t) visit(t * height + lesser(t, taller), height + (t < taller));
}

// An operand that many tiles share is first widened to fp32, a strip of columns at a time.
constexpr int kStrip = kStripVecs * kLanes;
static_assert(kStrip <= kMaxStrip);

struct WidenedStrip {
  const float* strip;  // [depth][kStrip]
  INLINE Vec operator()(Index k, int i) const { return load(strip + k * kStrip + i * kLanes); }
};

}  // namespace
}  // namespace kvrelay
