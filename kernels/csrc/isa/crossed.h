// int8 weights on AVX2, with half the multiplications: Winograd's inner product.
//
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
//
// The last two terms, summed once for each row and each column, are the "crossings". This takes as
// many instructions as the plain form, but only half of a core's vector units can multiply. Sums may
// wrap around on the way, and the results are still exactly the plain form's.
#pragma once

#include "tile.h"

namespace kvrelay {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr bool kCrossing = true;
#else
constexpr bool kCrossing = false;
#endif

constexpr int kCrossedRows = 4;  // of a tile, whose operands take twice the registers

// For each column of a vector, the weights of two pairs of inputs.
struct Quads {
  Pairs low, high;
};

// Like `tile`, but with operand(octet, half, i), a prefetch for each octet, and crossings in the sums.
template <int Vecs, int Rows = kCrossedRows, class Operand, class Prefetch, class Finish>
__attribute__((noinline)) void crossed_tile(const Pair* x, int rows, Index octets, Operand operand,
                                            Prefetch prefetcher, Finish finish) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return crossed_tile<Vecs, Rows - 1>(x, rows, octets, operand, prefetcher, finish);
  }
  Ints sums[Rows][Vecs] = {};
  for (Index octet = 0; octet < octets; ++octet, x += 4) {
    prefetcher(octet);
    UNROLL for (int half = 0; half < 2; ++half) {
      Quads weights[Vecs];
      UNROLL for (int i = 0; i < Vecs; ++i) {
        weights[i] = operand(octet, half, i);
        keep_in_register(weights[i].low), keep_in_register(weights[i].high);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Pair* pairs = x + r * kPairStride + 2 * half;
        const Pairs low = splat(pairs[0]), high = splat(pairs[1]);
        UNROLL for (int i = 0; i < Vecs; ++i) {
          sums[r][i] = fma(low + weights[i].high, high + weights[i].low, sums[r][i]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int i = 0; i < Vecs; ++i) finish(r, i, sums[r][i]);
  }
}

// `x` is padded with zeros to whole vectors.
INLINE uint32_t sum_crossings(const Pair* x, Index n) {
  typedef uint64_t Longs __attribute__((vector_size(sizeof(Pairs))));
  Ints sums = {};
  for (Index i = 0; i < n; i += 2 * kLanes) {
    const Pairs quads = load<Pairs>(x + i / 2);
    sums = fma(quads, (Pairs)((Longs)quads >> 32), sums);
  }
  uint32_t total = 0;
  UNROLL for (int i = 0; i < kLanes; ++i) total += sums[i];
  return total;
}

}  // namespace
}  // namespace kvrelay
