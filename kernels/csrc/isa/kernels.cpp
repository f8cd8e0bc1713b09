// Compiled once for each instruction set, with KVRELAY_ISA naming the table that it exports.
#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "fixed.h"
#include "floating.h"
#include "quantized.h"
#include "rowwise.h"

#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)

namespace kvrelay {
namespace {

void linear(const LinearSlice& slice, Index first, Index end, Scratch& scratch) {
  switch (slice.type) {
    case WeightType::bfloat16: return multiply_floats<BFloat16Row>(slice, first, end, scratch.strip);
    case WeightType::float16: return multiply_floats<Float16Row>(slice, first, end, scratch.strip);
    case WeightType::float32: return multiply_floats<Float32Row>(slice, first, end, scratch.strip);
    case WeightType::int16: return multiply_fixed<3>(slice, first, end, scratch.strip);
    case WeightType::int8: return multiply_fixed<2>(slice, first, end, scratch.strip);
    case WeightType::fp8: return multiply_quantized<Fp8Code>(slice, first, end, scratch.strip);
    case WeightType::fp4: return multiply_quantized<Fp4Code>(slice, first, end, scratch.strip);
    case WeightType::int4: return multiply_quantized<Int4Code>(slice, first, end, scratch.strip);
  }
}

// Multiplies and adds in registers alone.
template <class Factor, class Sum> double burn_as(Index rounds) {
  constexpr int kChains = 12;  // enough to hide the latency of two multiply-add units
  volatile Factor unknown = {};
  Factor factor = unknown;
  Sum chains[kChains];
  UNROLL for (Sum& chain : chains) chain = (Sum)unknown;
  for (Index i = 0; i < rounds; ++i) {
    UNROLL for (Sum& chain : chains) {
      keep_in_register(factor);
      chain = fma(factor, factor, chain);
    }
  }
  UNROLL for (Sum& chain : chains) unknown = (Factor)chain;
  return 2.0 * sizeof factor / sizeof factor[0] * kChains * rounds;
}

double burn(Index rounds, bool fixed_point) {
  return fixed_point ? burn_as<Pairs, Ints>(rounds) : burn_as<Vec, Vec>(rounds);
}

template <int kStreams, bool kPrefetching> double drain_as(const uint8_t* memory, Index size) {
  constexpr int kLine = 64;
  const Index stream_bytes = (size / kStreams / kLine - 17) * kLine;  // not a power of two
  Bits seen = {};
  for (Index at = 0; at < stream_bytes; at += kLine) {
    UNROLL for (int s = 0; s < kStreams; ++s) {
      if (kPrefetching) prefetch(memory + s * stream_bytes + at + 16 * kLine);
      seen |= load<Bits>(memory + s * stream_bytes + at);
    }
  }
  [[maybe_unused]] volatile Bits used = seen;
  return greater<Index>(0, kStreams * stream_bytes);
}

// Which is faster depends on the processor.
double drain(const uint8_t* memory, Index size, bool prefetching) {
  return prefetching ? drain_as<8, true>(memory, size) : drain_as<4, false>(memory, size);
}

}  // namespace

const Kernels KVRELAY_ISA = {
    NAME_OF(KVRELAY_ISA), linear, attend, quantize, add, scale, rms_norm, silu_mul, gelu_mul,
    route, clamped_swiglu, add_scaled, add_gated, delta_step, sigmoid_mul,
    rotate, store_kv, widen_run, burn, drain,
};

}  // namespace kvrelay
