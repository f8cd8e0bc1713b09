// A linear layer's weights, in the order in which the kernel reads them.
//
// The layout is [slice of inputs][panel of kPanel outputs][input][output], the same for every
// instruction set. kernels.h has that of a fixed-point slice. The last panel is padded with zeros.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"

namespace kvrelay {

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Of a floating-point type.
inline Index element_bytes(WeightType type) { return type == WeightType::float32 ? 4 : 2; }

inline bool is_fixed_point(WeightType type) {
  return type == WeightType::int16 || type == WeightType::int8;
}

struct Matrix {
  Index outputs, inputs;
  WeightType type;
  char* storage;            // not owned
  std::vector<float> bias;  // empty for none

  Index panels() const { return ceil_div(outputs, kPanel); }

  Index panel_bytes(Index depth) const {
    if (!is_fixed_point(type)) return kPanel * depth * element_bytes(type);
    const Index octets = ceil_div(depth, 8);
    return kPanel * (type == WeightType::int16 ? 4 + 12 * octets : 8 + 8 * octets);
  }

  // Calls visit(first input, depth, where the slice starts). The cuts depend on `inputs` alone.
  template <class Visit> void for_each_slice(Visit visit) const {
    const Index most = ceil_div(inputs, ceil_div(inputs, kSliceDepth));
    for (Index first = 0; first < inputs; first += most) {
      visit(first, std::min(most, inputs - first), first / most * panels() * panel_bytes(most));
    }
  }

  // The product of `rows` of `x` with the slice that `for_each_slice` has described.
  LinearSlice slice(const Inputs& x, Index rows, Index first, Index depth, Index start, Outputs out) const {
    return {&x, int(rows), int(depth), storage + start, type, bias.empty() ? nullptr : bias.data(),
            first == 0, out, outputs};
  }

  Index bytes() const {
    Index total = 0;
    for_each_slice([&](Index, Index depth, Index) { total += panels() * panel_bytes(depth); });
    return total;
  }

  // `weights` is [outputs][inputs]. int16 is made from bf16, and int8 from any floats.
  void pack(const Kernels& kernels, const void* weights, WeightType source);

  // Widens one row of the weights, so that a tied head is also the embedding table.
  void unpack_row(const Kernels& kernels, Index output, float* out) const;
};

}  // namespace kvrelay
