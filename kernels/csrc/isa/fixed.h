// One slice of a linear layer with fixed-point weights.
//
// Each row of inputs becomes 16-bit integers with a step of its own. The sums are exact, so they
// are the same in any batch and on any instruction set.
#pragma once

#include "crossed.h"
#include "slice.h"

namespace kvrelay {
namespace {

// Pads with zeros to a multiple of 16. A row that is not finite gets a NaN step.
void quantize(const float* x, Index n, WeightType type, Inputs& inputs, Index row) {
  const bool int8 = type == WeightType::int8;
  const float most = int8 ? kInt8InputPeak : kInt16InputPeak, most_norm = int8 ? kInt8InputNorm : kInt16InputNorm;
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
  const float step = peak * greater(1 / most, __builtin_sqrtf(squares.total()) / most_norm);
  constexpr float kRounder = 0x1.8p23f;  // leaves round(v) in a float's low bits
  Pair* out = inputs.pairs[row];
  for (Index i = 0; i < (n + 15) / 16 * 16; i += kLanes) {
    const Vec rounded = load(x + i, n - i) * (1 / step) + kRounder;
    store(out + i / 2, __builtin_convertvector((Bits)rounded, Halves));
  }
  inputs.steps[row] = step;
  if (kCrossing && int8) inputs.crossings[row] = sum_crossings(out, n);
}

// A tile covers one band, or two where a vector is as wide as a band.
constexpr int kFixedColumns = kLanes < kBand ? kBand : kPanel, kFixedVecs = kFixedColumns / kLanes;
constexpr int kFixedRows = kSums / kFixedVecs;
constexpr int kOctetBytes = 2 * kFixedColumns / kBand * kOctetWords;  // of a tile, in one plane
constexpr int kUnpackingRows = 2;  // unpacking takes about as long as multiplying so many

INLINE Index pace_of_each(Index bytes, int tiles) { return (bytes + tiles - 1) / tiles; }

// The two int16 weights of each word: its bytes, signed and shifted as the low nibbles of `shifts` say.
INLINE Quads expand(Words bytes, Words shifts) {
#if defined(__AVX2__)
  constexpr int64_t kUp = 0x0040201008040201, kDown = 0x00c0e0f0f8fcfeff;  // 1, 2, 4... and -1, -2, -4...
#endif
#if defined(__AVX512F__)
  const __m512i table = {kUp, kDown, kUp, kDown, kUp, kDown, kUp, kDown};
  const __m512i factors = _mm512_shuffle_epi8(table, (__m512i)(shifts & 0x0f0f));
  return {(Pairs)_mm512_maddubs_epi16((__m512i)(bytes & 0x00ff), factors),
          (Pairs)_mm512_maddubs_epi16((__m512i)(bytes & 0xff00), factors)};
#elif defined(__AVX2__)
  const __m256i factors = _mm256_shuffle_epi8(__m256i{kUp, kDown, kUp, kDown}, (__m256i)(shifts & 0x0f0f));
  return {(Pairs)_mm256_maddubs_epi16((__m256i)(bytes & 0x00ff), factors),
          (Pairs)_mm256_maddubs_epi16((__m256i)(bytes & 0xff00), factors)};
#else
  const auto factor = [](Words n) {
    return (1 + (n & 1)) * (1 + 3 * (n >> 1 & 1)) * (1 + 15 * (n >> 2 & 1)) * (1 - (n >> 2 & 2));
  };
  return {(Pairs)((bytes & 0x00ff) * factor(shifts)), (Pairs)((bytes >> 8) * factor(shifts >> 8))};
#endif
}

// The weights of kFixedColumns columns.
template <int Planes> struct Bands {
  const uint16_t* words;
  Index plane_words, octets;

  INLINE const uint16_t* find(Index octet, int i) const {
    const int column = i * kLanes;
    return words + (column / kBand * octets + octet) * kOctetWords + column % kBand * 2;
  }

  // A tile's vector i, for the first or the second half of an octet.
  INLINE Quads at(Index octet, int half, int i) const {
    const Words bytes = load<Words>(find(octet, i) + half * plane_words);
    if constexpr (Planes == 3) return expand(bytes, load<Words>(find(octet, i) + 2 * plane_words) >> 4 * half);
    return {(Pairs)(bytes << 8) >> 8, (Pairs)bytes >> 8};
  }

  // Calls visit(pair, i, weights) for every pair of inputs and each of a tile's vectors.
  template <class Prefetch, class Visit> INLINE void unpack(Prefetch prefetcher, Visit visit) const {
    for (Index octet = 0; octet < octets; ++octet) {
      prefetcher(octet);
      UNROLL for (int i = 0; i < kFixedVecs; ++i) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const Quads weights = at(octet, half, i);
          visit(4 * octet + 2 * half, i, weights.low);
          visit(4 * octet + 2 * half + 1, i, weights.high);
        }
      }
    }
  }

  // Into L1, for a reader that goes straight through.
  INLINE void prefetch_after(Index octet) const {
    UNROLL for (int i = 0; i < kFixedColumns / kBand; ++i) {
      UNROLL for (int plane = 0; plane < Planes; ++plane) {
        __builtin_prefetch(find(octet + 10, i * kBand / kLanes) + plane * plane_words);
      }
    }
  }

  // For the bands after these. It is called once for an octet, and moves on by `pace` bytes.
  INLINE Lookahead<Planes> lookahead(Index pace) const {
    return {reinterpret_cast<const char*>(words) + kOctetBytes * octets, 2 * plane_words, pace};
  }
};

// So few rows use each weight straight from its register, which keeps memory busy all the time.
constexpr int kFewRows = kFixedRows / 2;

template <int Rows = kFewRows, int Planes, class Finish>
void multiply_few(const Pair* x, int rows, Bands<Planes> bands, Finish finish) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_few<Rows - 1>(x, rows, bands, finish);
  }
  Ints sums[Rows][kFixedVecs] = {};
  const auto prefetcher = [&](Index octet) __attribute__((always_inline)) { bands.prefetch_after(octet); };
  bands.unpack(prefetcher, [&](Index pair, int i, Pairs weights) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < Rows; ++r) sums[r][i] = fma(splat(x[r * kPairStride + pair]), weights, sums[r][i]);
  });
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int i = 0; i < kFixedVecs; ++i) finish(r, i, sums[r][i]);
  }
}

// The first tile unpacks the weights, in the shadow of its products, and leaves them for the others.
template <class Finisher>
INLINE void multiply_crossed(const LinearSlice& slice, Bands<2> bands, const uint32_t* crossings, Quads* strip,
                             Finisher finisher) {
  const auto place = [=](Index octet, int half, int i) { return strip + (2 * octet + half) * kFixedVecs + i; };
  const auto unpacked = [=](Index octet, int half, int i) { return *place(octet, half, i); };
  const auto unpacking = [=](Index octet, int half, int i) __attribute__((always_inline)) {
    return *place(octet, half, i) = bands.at(octet, half, i);
  };
  Lookahead<2> ahead = bands.lookahead(pace_of_each(kOctetBytes, count_tiles<kCrossedRows>(slice.rows)));
  for_each_tile<kCrossedRows>(slice.rows, [&](int first_row, int rows) {
    const auto finish = [plain = finisher(first_row, rows), crossings,
                         down = slice.x->crossings + first_row](int r, int i, Ints sum) {
      plain(r, i, (Ints)((Bits)sum - load<Bits>(crossings + i * kLanes) - down[r]));
    };
    const auto multiply = [&](auto operand) {
      crossed_tile<kFixedVecs>(slice.x->pairs[first_row], rows, bands.octets, operand, ahead, finish);
    };
    first_row == 0 ? multiply(unpacking) : multiply(unpacked);
    ahead.at += bands.octets * ahead.pace;
  });
}

template <int Planes, class Finisher>
INLINE void multiply_many(const LinearSlice& slice, Bands<Planes> bands, Pair* strip, Finisher finisher) {
  const auto place = [=](Index pair, int i) { return strip + pair * kFixedColumns + i * kLanes; };
  const auto unpacked = [=](Index pair, int i) { return load<Pairs>(place(pair, i)); };
  // A stream's drafts are so few rows that memory is still the limit, and must not idle meanwhile.
  Lookahead<Planes> ahead = bands.lookahead(kOctetBytes * kUnpackingRows / (kUnpackingRows + slice.rows));
  bands.unpack(ahead, [=](Index pair, int i, Pairs weights) { store(place(pair, i), weights); });
  ahead.at += bands.octets * ahead.pace;
  ahead.pace = pace_of_each(kOctetBytes - ahead.pace, count_tiles<kFixedRows>(slice.rows));
  for_each_tile<kFixedRows>(slice.rows, [&](int first_row, int rows) {
    const Pair* x = slice.x->pairs[first_row];
    tile<kPairStride, kFixedVecs>(x, rows, 4 * bands.octets, unpacked, ahead, finisher(first_row, rows));
    ahead.at += bands.octets * ahead.pace;
  });
}

template <int Planes> void multiply_fixed(const LinearSlice& slice, Index panel, Index end, float* scratch) {
  const Index octets = (slice.depth + 7) / 8, columns = (slice.columns + kPanel - 1) / kPanel * kPanel;
  const Index band_words = octets * kOctetWords, plane_words = columns / kBand * band_words;
  const float* weight_steps = static_cast<const float*>(slice.weights);
  const uint32_t* crossings = reinterpret_cast<const uint32_t*>(weight_steps + columns);
  const uint16_t* planes = reinterpret_cast<const uint16_t*>(crossings + (Planes == 2 ? columns : 0));

  for (Index column = panel * kPanel; column < end * kPanel; column += kFixedColumns) {
    const Bands<Planes> bands{planes + column / kBand * band_words, plane_words, octets};
    const auto finisher = [&](int first_row, int rows) {
      return [destination = Destination<kFixedVecs, kLanes>(slice, first_row, rows, column),
              across = weight_steps + column, down = slice.x->steps + first_row](int r, int i, Ints sum) {
        destination(r, i, __builtin_convertvector(sum, Vec) * load(across + i * kLanes) * down[r]);
      };
    };
    if (slice.rows <= kFewRows) {
      multiply_few(slice.x->pairs[0], slice.rows, bands, finisher(0, slice.rows));
    } else if constexpr (kCrossing && Planes == 2) {
      multiply_crossed(slice, bands, crossings + column, reinterpret_cast<Quads*>(scratch), finisher);
    } else {
      multiply_many(slice, bands, reinterpret_cast<Pair*>(scratch), finisher);
    }
  }
}

}  // namespace
}  // namespace kvrelay
