// A mixture of experts: the rows that chose an expert are gathered, and go through its part of a
// stacked matrix together. An expert that no row chose is never read.
//
// A "pair" is a row and one of its choices. Pairs are sorted by expert, and each has a row in the
// workspace. What a pair computes does not depend on which others share its expert.
#include <cstring>

#include "ops.h"

namespace kvrelay {
namespace {

// Below about this many rows, reading an expert's weights takes longer than multiplying them.
constexpr Index kRowsPerRead = 6;
constexpr Index kProductsPerThread = 12;

// An expert's outputs need not start or end with a panel, so whole panels around them are computed.
Index panel_span(Index outputs) { return outputs % kPanel ? (outputs / kPanel + 2) * kPanel : outputs; }

}  // namespace

void Ops::sort_pairs(Rows scores, const Mixture& mixture) {
  const int chosen = mixture.chosen;
  choices_.resize(scores.count * chosen);
  share(scores.count, scores.width * chosen, [&](Index first, Index end) {
    for (Index row = first; row < end; ++row) {
      kernels.route(scores[row], scores.width, chosen, mixture.normalized, &choices_[row * chosen]);
    }
  });

  // A counting sort. The start of expert e's run is counted at e + 2, and moves to e + 1 as it fills.
  run_starts_.assign(mixture.held + 2, 0);
  for (Choice& choice : choices_) {
    choice.expert -= mixture.first_held;
    if (choice.expert < 0 || choice.expert >= mixture.held) choice.expert = -1;
    else ++run_starts_[choice.expert + 2];
  }
  for (int i = 1; i < mixture.held + 2; ++i) run_starts_[i] += run_starts_[i - 1];
  pairs_.resize(run_starts_.back());
  for (size_t i = 0; i < choices_.size(); ++i) {
    Choice& choice = choices_[i];
    if (choice.expert < 0) continue;
    choice.pair = run_starts_[choice.expert + 1]++;
    pairs_[choice.pair] = {int32_t(i / chosen), choice.expert};
  }
}

// out[pair] = input(pair) times the pair's expert.
template <class Input> void Ops::multiply_pairs(Input input, const Matrix& stack, int experts, Rows out) {
  const Index outputs = stack.outputs / experts;
  const auto cost = [&](int expert) {
    const Index rows = run_starts_[expert + 1] - run_starts_[expert];
    return rows ? rows + kRowsPerRead : 0;
  };
  Index total = 0;
  for (int expert = 0; expert < experts; ++expert) total += cost(expert);

  products_.clear();
  const Index wanted = pool.threads() == 1 ? 1 : pool.threads() * kProductsPerThread;
  for (int expert = 0; expert < experts; ++expert) {
    if (!cost(expert)) continue;
    const Index first = expert * outputs / kPanel, panels = ceil_div((expert + 1) * outputs, kPanel) - first;
    const Index parts = std::min(panels, ceil_div(wanted * cost(expert), total));
    for (Index part = 0; part < parts; ++part) {
      products_.push_back({expert, first + panels * part / parts, first + panels * (part + 1) / parts});
    }
  }

  pool.run(products_.size(), [&](Index item) {
    thread_local const auto inputs = std::make_unique<Inputs>();
    const Product& product = products_[item];
    const Index start = run_starts_[product.expert], count = run_starts_[product.expert + 1] - start;
    const Index batches = ceil_div(count, kSliceRows), first_column = product.expert * outputs / kPanel * kPanel;
    for (Index batch = 0; batch < batches; ++batch) {
      const Index top = start + count * batch / batches, rows = start + count * (batch + 1) / batches - top;
      stack.for_each_slice([&](Index first, Index depth, Index at) {
        for (Index row = 0; row < rows; ++row) load_input(input(top + row) + first, depth, stack, *inputs, row);
        const Outputs to{out[top], out.width, first_column};
        const LinearSlice slice = stack.slice(*inputs, rows, first, depth, at, to, product.expert);
        kernels.linear(slice, product.first_panel, product.end_panel, scratch());
      });
    }
  });
}

Index Mixture::workspace_width(Index width, Index hidden) const {
  return chosen * (panel_span(2 * width) + width + panel_span(hidden));
}

void Ops::mix_experts(Rows x, Rows scores, const Matrix& gate_up, const Matrix& down, const Mixture& mixture,
                      float* workspace, Rows out) {
  sort_pairs(scores, mixture);
  const Index pairs = pairs_.size(), width = down.inputs, hidden = x.width;
  const Rows wide{workspace, pairs, panel_span(2 * width)};
  const Rows gated{wide[pairs], pairs, width}, terms{gated[pairs], pairs, panel_span(hidden)};

  multiply_pairs([&](Index pair) { return x[pairs_[pair].row]; }, gate_up, mixture.held, wide);
  for_each_row(gated, [&](Index pair) {
    const float* gate = wide[pair] + pairs_[pair].expert * 2 * width % kPanel;
    if (mixture.limit) kernels.clamped_swiglu(gate, gate + width, mixture.limit, gated[pair], width);
    else kernels.silu_mul(gate, gate + width, gated[pair], width);
  });
  multiply_pairs([&](Index pair) { return gated[pair]; }, down, mixture.held, terms);

  for_each_row({nullptr, out.count, hidden * mixture.chosen}, [&](Index row) {
    std::memset(out[row], 0, hidden * sizeof(float));
    for (int i = 0; i < mixture.chosen; ++i) {
      const Choice& choice = choices_[row * mixture.chosen + i];
      if (choice.expert < 0) continue;
      kernels.add_scaled(out[row], terms[choice.pair] + choice.expert * hidden % kPanel, choice.weight, hidden);
    }
  });
}

void Ops::add_gated(Rows x, Rows delta, const float* scores) {
  for_each_row(x, [&](Index row) { kernels.add_gated(x[row], delta[row], scores[row], x.width); });
}

}  // namespace kvrelay
