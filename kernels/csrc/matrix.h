// A linear layer's weights, in the order in which the kernel reads them.
//
// The layout is [slice of inputs][panel of kPanel outputs][input][output], the same for every
// instruction set. The last panel is padded with zeros.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"

namespace kvrelay {

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

struct Matrix {
  Index outputs, inputs;
  WeightType type;
  char* storage;            // not owned
  std::vector<float> bias;  // empty for none

  Index panels() const { return ceil_div(outputs, kPanel); }
  Index element_bytes() const { return type == WeightType::float32 ? 4 : 2; }
  Index bytes() const { return panels() * kPanel * inputs * element_bytes(); }

  // Calls visit(first input, depth, the slice's panels). The cuts depend on `inputs` alone.
  template <class Visit> void for_each_slice(Visit visit) const {
    const Index depth = ceil_div(inputs, ceil_div(inputs, kSliceDepth));
    for (Index first = 0; first < inputs; first += depth) {
      visit(first, std::min(depth, inputs - first),
            storage + first * panels() * kPanel * element_bytes());
    }
  }

  // `weights` is [outputs][inputs], of this matrix's type.
  void pack(const void* weights);

  // Widens one row of the original weights, so that a tied head is also the embedding table.
  void unpack_row(const Kernels& kernels, Index output, float* out) const;
};

}  // namespace kvrelay
