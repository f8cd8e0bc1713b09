// A linear layer's weights, in the order in which the kernel reads them.
//
// The layout is [slice of inputs][panel of kPanel outputs][input][output], the same for every
// instruction set. kernels.h has that of a fixed-point slice. The last panel is padded with zeros.
//
// Quantized codes keep a word of adjacent inputs together: [slice][panel][word][output]. After all the
// slices come the records of `Groups`, and then each expert's table, if there are any.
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

inline bool is_quantized(WeightType type) { return type >= WeightType::fp8; }

// Of quantized codes: how many inputs a word holds, and its size.
inline Index word_inputs(WeightType type) { return type == WeightType::fp8 ? 2 : 8; }
inline Index word_bytes(WeightType type) { return type == WeightType::fp8 ? 2 : 4; }

// See `Format` in kernels/quantized.py.
struct Grouping {
  WeightType scale_type = WeightType::float32;
  Index count = 0, size = 1, tables = 0;
};

// Some outputs of a quantized matrix, as `Quantized` holds them.
struct QuantizedRows {
  const uint8_t *codes, *scales, *zeros;
  Index count, row_bytes;
};

struct Matrix {
  Index outputs, inputs;
  WeightType type;
  Grouping grouping;
  char* storage = nullptr;       // not owned
  std::vector<float> bias = {};  // empty for none
  // Modules that are fused with this one, but have other types. Their outputs follow its own.
  std::vector<const Matrix*> joined = {};

  Index panels() const { return ceil_div(outputs, kPanel); }

  Index panel_bytes(Index depth) const {
    if (is_quantized(type)) return kPanel * ceil_div(depth, word_inputs(type)) * word_bytes(type);
    if (!is_fixed_point(type)) return kPanel * depth * element_bytes(type);
    const Index octets = ceil_div(depth, 8);
    return kPanel * (type == WeightType::int16 ? 4 + 12 * octets : 8 + 8 * octets);
  }

  // Calls visit(first input, depth, where the slice starts). The cuts depend on `inputs` alone.
  template <class Visit> void for_each_slice(Visit visit) const {
    const Index unit = is_quantized(type) ? 32 : 1;  // whole words, and whole groups of the smallest size
    const Index most = ceil_div(inputs, unit * ceil_div(inputs, kSliceDepth)) * unit;
    for (Index first = 0; first < inputs; first += most) {
      visit(first, std::min(most, inputs - first), first / most * panels() * panel_bytes(most));
    }
  }

  // The product of `rows` of `x` with the slice that `for_each_slice` has described.
  LinearSlice slice(const Inputs& x, Index rows, Index first, Index depth, Index start, Outputs out,
                    Index expert = 0) const {
    return {&x, int(rows), int(depth), storage + start, type, bias.empty() ? nullptr : bias.data(),
            first == 0, out, outputs, is_quantized(type) ? groups(first, expert) : Groups{}};
  }

  Groups groups(Index first_input, Index expert) const {
    return {storage + slices_bytes(), record_bytes(), grouping.count, grouping.scale_type, grouping.size,
            grouping.tables ? tables() + expert * inputs : nullptr, first_input};
  }

  int32_t* tables() const { return reinterpret_cast<int32_t*>(storage + slices_bytes() + records_bytes()); }

  Index bytes() const { return slices_bytes() + records_bytes() + 4 * grouping.tables * inputs; }

  // These two write some outputs, from `first_output` on, into storage that began as zeros.
  // `weights` is [count][inputs]. int16 is made from bf16, and int8 from any floats.
  void pack(const Kernels& kernels, const void* weights, WeightType source, Index first_output, Index count);
  void pack(const QuantizedRows& rows, Index first_output);

  // Widens one row of the weights, so that a tied head is also the embedding table.
  void unpack_row(const Kernels& kernels, Index output, float* out) const;

 private:
  Index slices_bytes() const {
    // Only the last slice of codes can end within a word.
    if (is_quantized(type)) return panels() * panel_bytes(inputs);
    Index total = 0;
    for_each_slice([&](Index, Index depth, Index) { total += panels() * panel_bytes(depth); });
    return total;
  }

  Index record_bytes() const {
    return kPanel * (element_bytes(grouping.scale_type) + (type == WeightType::int4));
  }

  Index records_bytes() const { return panels() * grouping.count * record_bytes(); }
};

}  // namespace kvrelay
