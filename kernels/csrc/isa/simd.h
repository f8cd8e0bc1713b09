// A vector of floats, as wide as the instruction set that this file is being compiled for.
//
// Lanes never mix, except in sums that go through `Sum16`. So the width does not show in a result,
// and every instruction set with a fused multiply-add gives the same bits.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace kvrelay {
namespace {

// A tile keeps kSums vectors of sums in registers, and leaves the rest for its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24, kStripVecs = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSums = 12, kStripVecs = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 16, kStripVecs = 2;
#else
constexpr int kLanes = 4, kSums = 8, kStripVecs = 2;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef Half Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Words __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }

INLINE Vec splat(float x) { return x - Vec{}; }

template <class V = Vec, class T> INLINE V load(const T* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V, class T> INLINE void store(T* to, V v) { __builtin_memcpy(to, &v, sizeof v); }

INLINE Pairs splat(const Pair& x) { return (Pairs)(load<int32_t>(&x) - Ints{}); }

// Out of line, since they are rare and would otherwise be copied into every unrolled loop.
template <class V, class T> __attribute__((noinline, cold)) V load_part(const T* from, Index n) {
  V v = {};
  if (n > 0) __builtin_memcpy(&v, from, n * sizeof(T));
  return v;
}

template <class V, class T> __attribute__((noinline, cold)) void store_part(T* to, V v, Index n) {
  if (n > 0) __builtin_memcpy(to, &v, n * sizeof(T));
}

// These two touch only the first `n` elements, where n may be any integer. Other lanes read as 0.
template <class V = Vec, class T> INLINE V load(const T* from, Index n) {
  return n >= kLanes ? load<V>(from) : load_part<V>(from, n);
}

template <class V, class T> INLINE void store(T* to, V v, Index n) {
  n >= kLanes ? store(to, v) : store_part(to, v, n);
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }  // into L2

// The compiler must have `v` in a register here, and knows nothing of its value afterwards.
template <class V> INLINE void keep_in_register([[maybe_unused]] V& v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#endif
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Adds both products of each lane's pair to `sums`. That is twice the work of the float form, at
// nearly the same cost, and exact.
INLINE Ints fma(Pairs a, Pairs b, Ints sums) {
#if defined(__AVX512VNNI__)
  sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
  sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  sums = (Ints)((Bits)sums + (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#elif defined(__x86_64__)
  sums += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  sums += vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  UNROLL for (int i = 0; i < kLanes; ++i) sums[i] += a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
#endif
  keep_in_register(sums);  // The compiler would reorder integer sums, and spill the products.
  return sums;
}

// If either is NaN, these give `b`. The full masks avoid a false warning in GCC's own headers.
INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

INLINE Vec widen(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Bits h = __builtin_convertvector(halves, Bits), exponent = h & 0x7c00;
  const Bits normal = ((h & 0x7fff) << 13) + (112 << 23);
  const Bits subnormal = (Bits)((Vec)(normal + (1 << 23)) - 0x1p-14f);
  const Bits finite = exponent == 0 ? subnormal : normal;
  return (Vec)((exponent == 0x7c00 ? normal + (112 << 23) : finite) | (h & 0x8000) << 16);
#endif
}

// Rounds to the nearest fp16. Saturates where that would overflow, and keeps NaN.
INLINE Halves narrow(Vec x) {
  x = min(splat(65504.f), max(splat(-65504.f), x));
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Halves)vcvt_f16_f32(x);
#else
  const Bits size = (Bits)x & 0x7fffffff;
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) - (Bits)splat(0.5f);
  const Bits finite = (Vec)size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector((x == x ? finite : 0x7e00) | ((Bits)x >> 16 & 0x8000), Halves);
#endif
}

// 2 to the power x, for x <= 0, within 3e-7. It is exactly 1 at 0 and exactly 0 from -127 down.
INLINE Vec exp2(Vec x) {
  constexpr float kPolynomial[] = {
      0.00132647272f, 0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.f};
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(x) + 127 in a float's low bits
  x = max(splat(-127.f), x);
  const Vec rounded = x + kRounder, fraction = x - (rounded - kRounder);
  Vec power = splat(kPolynomial[0]);
  UNROLL for (int i = 1; i < 6; ++i) power = fma(power, fraction, splat(kPolynomial[i]));
  return power * (Vec)((Bits)rounded << 23);
}

INLINE Ints lane_numbers() {
  Ints numbers = {};
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The greatest lane, in every lane.
INLINE Vec max_of_lanes(Vec v) {
#if defined(__clang__)
  float best = v[0];
  UNROLL for (int i = 1; i < kLanes; ++i) best = greater(v[i], best);
  return splat(best);
#else
  UNROLL for (int step = kLanes / 2; step; step /= 2) {
    v = max(v, __builtin_shuffle(v, lane_numbers() ^ step));
  }
  return v;
#endif
}

// Sixteen running sums on every instruction set: element i of a series goes to sum i % 16.
struct Sum16 {
  static constexpr int kParts = 16 / kLanes;
  Vec part[kParts];

  INLINE float total() const {
    float sums[16];
    __builtin_memcpy(sums, part, sizeof sums);
    UNROLL for (int step = 8; step; step /= 2) {
      UNROLL for (int i = 0; i < step; ++i) sums[i] += sums[i + step];
    }
    return sums[0];
  }
};

}  // namespace
}  // namespace kvrelay
