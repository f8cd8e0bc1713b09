// Compiled once for each instruction set, with KVRELAY_ISA naming the table that it exports.
#include "attention.h"
#include "linear.h"
#include "rowwise.h"

#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)

namespace kvrelay {
namespace {

double burn(Index rounds) {
  constexpr int kChains = 12;  // enough to hide the latency of two multiply-add units
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque);
  Vec chains[kChains];
  UNROLL for (Vec& chain : chains) chain = splat(opaque);
  for (Index i = 0; i < rounds; ++i) {
    UNROLL for (Vec& chain : chains) chain = fma(chain, factor, factor);
  }
  UNROLL for (Vec& chain : chains) opaque = max_of_lanes(chain)[0];
  return 2.0 * kLanes * kChains * rounds;
}

double drain(const uint8_t* memory, Index size) {
  constexpr int kStreams = 8, kLine = 64;
  const Index stream_bytes = (size / kStreams / kLine - 17) * kLine;  // not a power of two
  Bits seen = {};
  for (Index at = 0; at < stream_bytes; at += kLine) {
    UNROLL for (int s = 0; s < kStreams; ++s) {
      prefetch(memory + s * stream_bytes + at + 16 * kLine);
      seen |= load<Bits>(memory + s * stream_bytes + at);
    }
  }
  [[maybe_unused]] volatile Bits used = seen;
  return greater<Index>(0, kStreams * stream_bytes);
}

}  // namespace

const Kernels KVRELAY_ISA = {
    NAME_OF(KVRELAY_ISA), linear, attend, add, rms_norm, silu_mul, rotate, store_kv, widen_run,
    burn, drain,
};

}  // namespace kvrelay
