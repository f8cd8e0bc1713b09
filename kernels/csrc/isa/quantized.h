// One slice of a linear layer with a checkpoint's own quantized weights.
//
// Each weight is widened to the very float that its format defines, and sums run over the inputs in
// order, as in `tile`. So a row has the same bits whichever of the two paths its batch takes.
#pragma once

#include "floating.h"

namespace kvrelay {
namespace {

// What a group of inputs shares, for a vector of columns.
struct Scaling {
  Vec scale, offset;
};

// A code's Word holds kInputs inputs of one column, lowest first. widen() gives the weights of one.
struct Fp8Code {
  using Word = uint16_t;
  using Words = Halves;
  static constexpr int kInputs = 2;

  static INLINE Scaling scaling(Vec scale, const uint8_t*) { return {scale * 256, Vec{}}; }

  // In the place of an fp16's, the same bits mean a 256th, and so do subnormal ones.
  static INLINE Vec widen(Words words, int input, Scaling group) {
    typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
    const Words moved = (Words)((Signed)(input ? words : words << 8) >> 1);
    return kvrelay::widen(moved & 0xbf80) * group.scale;
  }
};

struct Fp4Code {
  using Word = uint32_t;
  using Words = Bits;
  static constexpr int kInputs = 8;

  static INLINE Scaling scaling(Vec scale, const uint8_t*) { return {scale, Vec{}}; }

  static INLINE Vec widen(Words words, int input, Scaling group) {
    const Bits codes = words >> 4 * input;
#if defined(__AVX512F__)
    const Vec values = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    return (Vec)_mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, values) * group.scale;
#else
#if defined(__AVX2__)
    const Vec size = _mm256_permutevar8x32_ps(Vec{0, .5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
#else
    const Vec normal = (Vec)(((codes & 7) << 22) + (126 << 23));  // 0.5 and 0.75 for 0 and 0.5
    const Vec size = min(normal, normal + normal - 1);
#endif
    return (Vec)((Bits)size | (words << (28 - 4 * input) & 0x80000000)) * group.scale;
#endif
  }
};

struct Int4Code {
  using Word = uint32_t;
  using Words = Bits;
  static constexpr int kInputs = 8;

  static INLINE Scaling scaling(Vec scale, const uint8_t* zeros) {
#if defined(__AVX512F__)
    const Ints wide = (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(zeros));
#elif defined(__AVX2__)
    const Ints wide = (Ints)_mm256_cvtepu8_epi32(__m128i{load<int64_t>(zeros), 0});
#else
    const Ints wide = {zeros[0], zeros[1], zeros[2], zeros[3]};
#endif
    return {scale, -scale * __builtin_convertvector(wide, Vec)};
  }

  // With a 16-bit scale, nothing here rounds.
  static INLINE Vec widen(Words words, int input, Scaling group) {
    return fma(__builtin_convertvector((Ints)(words >> 4 * input & 15), Vec), group.scale, group.offset);
  }
};

template <class Code> class QuantizedPanel {
  using Word = typename Code::Word;
  static constexpr int kInputs = Code::kInputs;

 public:
  INLINE QuantizedPanel(const LinearSlice& slice, Index panel)
      : groups_(slice.groups),
        depth_(slice.depth),
        words_(static_cast<const Word*>(slice.weights) + panel * count_words()),
        records_(groups_.records + panel * groups_.count * groups_.record_bytes) {}

  // Calls visit(k, i, weights) for each input in order, and for Vecs vectors from `column` on.
  template <int Vecs, int Spacing, class Visit> INLINE void widen(int column, Visit visit) const {
    const auto words = [&](Index k, int i) {
      return load<typename Code::Words>(words_ + k / kInputs * kPanel + column + i * Spacing);
    };
    const Index in_words = groups_.of_input ? 0 : depth_ / kInputs * kInputs;
    Index k = 0;
    for (Index group = groups_.first_input / groups_.size; k < in_words; ++group) {
      Scaling shared[Vecs];
      UNROLL for (int i = 0; i < Vecs; ++i) shared[i] = scaling(group, column + i * Spacing);
      const Index end = lesser(in_words, (group + 1) * groups_.size - groups_.first_input);
      for (; k < end; k += kInputs) {
        const char* soon = reinterpret_cast<const char*>(words_ + (k / kInputs + 16) * kPanel);
        UNROLL for (size_t at = 0; at < kPanel * sizeof(Word); at += 64) __builtin_prefetch(soon + at);
        UNROLL for (int input = 0; input < kInputs; ++input) {
          UNROLL for (int i = 0; i < Vecs; ++i) visit(k + input, i, Code::widen(words(k, i), input, shared[i]));
        }
      }
    }
    // Inputs that a table assigns to their groups, or else those of a last, partial word.
    for (; k < depth_; ++k) {
      const Index input = groups_.first_input + k;
      const Index group = groups_.of_input ? groups_.of_input[input] : input / groups_.size;
      UNROLL for (int i = 0; i < Vecs; ++i) {
        visit(k, i, Code::widen(words(k, i), k % kInputs, scaling(group, column + i * Spacing)));
      }
    }
  }

  // The hardware cannot foresee these: a slice reads only some of each panel's records.
  INLINE void prefetch_next_records() const {
    const Index first = groups_.of_input ? 0 : groups_.first_input / groups_.size;
    const Index end = groups_.of_input ? groups_.count : (groups_.first_input + depth_ - 1) / groups_.size + 1;
    const char* next = records_ + groups_.count * groups_.record_bytes;
    for (Index at = first * groups_.record_bytes; at < end * groups_.record_bytes; at += 64) prefetch(next + at);
  }

  // For the `panels` after as many from this one on. So many tiles share it.
  INLINE Lookahead<2> lookahead(int panels, Index tiles) const {
    const Index bytes_per_quad = 4 * panels * kPanel * sizeof(Word) / kInputs;
    const char* next = reinterpret_cast<const char*>(words_ + panels * count_words());
    return {next, Index(panels * count_words() * sizeof(Word) / 2), (bytes_per_quad / 2 + tiles - 1) / tiles};
  }

 private:
  INLINE Index count_words() const { return (depth_ + kInputs - 1) / kInputs * kPanel; }

  INLINE Scaling scaling(Index group, int column) const {
    const char* record = records_ + group * groups_.record_bytes;
    const uint8_t* zeros = reinterpret_cast<const uint8_t*>(record + groups_.record_bytes - kPanel) + column;
    if (groups_.scale_type == WeightType::float32) return Code::scaling(load(record + 4 * column), zeros);
    const Halves halves = load<Halves>(record + 2 * column);
    const bool brain = groups_.scale_type == WeightType::bfloat16;
    return Code::scaling(brain ? (Vec)(__builtin_convertvector(halves, Bits) << 16) : kvrelay::widen(halves), zeros);
  }

  const Groups groups_;
  const Index depth_;
  const Word* words_;    // [word of inputs][kPanel]
  const char* records_;  // [group]
};

// So few rows use each weight straight from its register.
constexpr int kPanelVecs = kPanel / kLanes;
constexpr int kFewQuantizedRows = kSums / kPanelVecs < 4 ? kSums / kPanelVecs : 4;

template <class Code, int Rows = kFewQuantizedRows>
__attribute__((noinline)) void multiply_from_registers(const LinearSlice& slice, Index panel) {
  if constexpr (Rows > 1) {
    if (slice.rows < Rows) return multiply_from_registers<Code, Rows - 1>(slice, panel);
  }
  const QuantizedPanel<Code> weights(slice, panel);
  const Destination<kPanelVecs, kLanes> finish(slice, 0, Rows, panel * kPanel);
  const float* x = slice.x->floats[0];
  weights.prefetch_next_records();
  Vec sums[Rows][kPanelVecs] = {};
  weights.template widen<kPanelVecs, kLanes>(0, [&](Index k, int i, Vec weight) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r][i] = fma(splat(x[r * kSliceStride + k]), weight, sums[r][i]);
      keep_in_register(sums[r][i]);
    }
  });
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int i = 0; i < kPanelVecs; ++i) finish(r, i, sums[r][i]);
  }
}

// Widens a strip for the floating-point tiles. Its vector i covers half i % 2 of panel i / 2.
template <class Code> void multiply_from_strip(LinearSlice slice, Index panel, Index end, float* strip) {
  constexpr int kStripPanels = kStripVecs / 2, kRows = kSums / kStripVecs;
  const int panels = lesser<Index>(kStripPanels, end - panel);
  slice.columns = lesser(slice.columns, end * kPanel);  // A strip's missing panel is never stored.
  const Index passes = count_tiles<kRows>(slice.rows) * (kHalfPanel / kLanes);
  Lookahead<2> ahead = QuantizedPanel<Code>(slice, panel).lookahead(kStripPanels, passes);
  for (int c = 0; c < kHalfPanel; c += kLanes) {
    for (int p = 0; p < panels; ++p) {
      const QuantizedPanel<Code> weights(slice, panel + p);
      if (c == 0) weights.prefetch_next_records();
      weights.template widen<2, kHalfPanel>(c, [to = strip + 2 * p * kLanes](Index k, int i, Vec weight) {
        store(to + k * kStrip + i * kLanes, weight);
      });
    }
    for_each_tile<kRows>(slice.rows, [&](int first_row, int rows) {
      const Destination<kStripVecs, kHalfPanel> finish(slice, first_row, rows, panel * kPanel + c);
      tile<kSliceStride, kStripVecs>(slice.x->floats[first_row], rows, slice.depth, WidenedStrip{strip}, ahead, finish);
      ahead.at += slice.depth / 4 * ahead.pace;
    });
  }
}

template <class Code> void multiply_quantized(const LinearSlice& slice, Index panel, Index end, float* scratch) {
  if (slice.rows <= kFewQuantizedRows) {
    for (; panel < end; ++panel) multiply_from_registers<Code>(slice, panel);
  } else {
    for (; panel < end; panel += kStripVecs / 2) multiply_from_strip<Code>(slice, panel, end, scratch);
  }
}

}  // namespace
}  // namespace kvrelay
