// Gated DeltaNet, and the gates of the attention layers that go with it.
#include <cmath>
#include <cstring>

#include "ops.h"

namespace kvrelay {
namespace {

// Calls visit(in the cache, floats before it, floats) for each piece of one layer of a head's state.
template <class Visit>
void for_each_piece(const StatePaging& states, const int32_t* blocks, int head, int layer, Visit visit) {
  for (Index done = 0, run; done < states.layer_floats; done += run) {
    const Index at = layer * states.layer_floats + done, offset = at % states.span_floats;
    run = std::min(states.layer_floats - done, states.span_floats - offset);
    const Index block = blocks[at / states.span_floats];
    visit(states.cache + block * states.block_floats + head * states.span_floats + offset, done, run);
  }
}

// In double, so that no choice of the maths library shows in a float.
float decay_of(float a_log, float step) {
  const double softplus = step > 20 ? step : std::log1p(std::exp(double{step}));
  return std::exp(-std::exp(double{a_log}) * softplus);
}

}  // namespace

// An item is one key head of one sequence. Its state is gathered once, and stays in L2 meanwhile.
void Ops::delta_net(Rows qkvz, Rows rates, const DeltaWeights& weights, const StatePaging& states,
                    int layer, Rows out) {
  const int heads = states.heads, values = states.values, dk = states.key_dim, dv = states.value_dim;
  const Index keys = Index{heads} * dk, channels = 2 * keys + out.width;
  const Index own_channels = 2 * dk + values * dv;
  share(states.sequences * heads, states.layer_floats, [&](Index first, Index end) {
    thread_local std::vector<float> memory;
    memory.resize(states.layer_floats + own_channels + values + 16);
    float* state = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(float);
    float *convolved = state + states.layer_floats, *decays = convolved + own_channels;
    for (Index item = first; item < end; ++item) {
      const Index sequence = item / heads, index = item % heads, value = index * values;
      const DeltaHead head{dk,           dv,           values,       states.taps,
                           channels,     own_channels, index * dk,   keys + index * dk,
                           2 * keys + value * dv,      channels + value * dv,
                           weights.conv, weights.norm, weights.eps};
      Index row = 0;
      for (Index line = states.bounds[sequence]; line < states.bounds[sequence + 1]; ++line) {
        const int32_t until = *states.line(line), *blocks = states.line(line) + 1;
        if (line == states.bounds[sequence]) {
          row = until;
          if (*blocks < 0) std::fill_n(state, states.layer_floats, 0.f);
          else for_each_piece(states, blocks, index, layer, [&](float* from, Index at, Index count) {
            std::memcpy(state + at, from, count * sizeof(float));
          });
          continue;
        }
        for (; row < until; ++row) {
          const float* steps = rates[row] + rates.width / 2 + value;
          for (int i = 0; i < values; ++i) {
            decays[i] = decay_of(weights.a_log[value + i], steps[i] + weights.step_bias[value + i]);
          }
          kernels.delta_step(head, qkvz[row], decays, rates[row] + value, state, convolved,
                             out[row] + value * dv);
        }
        if (*blocks < 0) continue;
        for_each_piece(states, blocks, index, layer, [&](float* to, Index at, Index count) {
          std::memcpy(to, state + at, count * sizeof(float));
        });
      }
    }
  });
}

void Ops::split_gates(Rows gated, int head_dim, Rows qkv, Rows gates) {
  for_each_row(gated, [&](Index row) {
    const Index size = head_dim * sizeof(float), queries = gates.width;
    for (Index at = 0; at < queries; at += head_dim) {
      std::memcpy(qkv[row] + at, gated[row] + 2 * at, size);
      std::memcpy(gates[row] + at, gated[row] + 2 * at + head_dim, size);
    }
    std::memcpy(qkv[row] + queries, gated[row] + 2 * queries, (qkv.width - queries) * sizeof(float));
  });
}

void Ops::sigmoid_mul(Rows x, Rows gates) {
  for_each_row(x, [&](Index row) { kernels.sigmoid_mul(x[row], gates[row], x.width); });
}

}  // namespace kvrelay
