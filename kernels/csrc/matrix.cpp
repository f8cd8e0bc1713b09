#include "matrix.h"

#include <cstring>

namespace kvrelay {
namespace {

// Where a column lies within a row of its panel. For bf16, see BFloat16Row.
Index place(WeightType type, Index column) {
  constexpr int half = kPanel / 2;
  return type == WeightType::bfloat16 ? column % half * 2 + column / half : column;
}

template <class T> void pack_as(const Matrix& matrix, const T* weights) {
  matrix.for_each_slice([&](Index first, Index depth, char* panels) {
    for (Index output = 0; output < matrix.panels() * kPanel; ++output) {
      T* to = reinterpret_cast<T*>(panels) + output / kPanel * depth * kPanel +
              place(matrix.type, output % kPanel);
      const bool padding = output >= matrix.outputs;
      const Index from = output * matrix.inputs + first;
      for (Index k = 0; k < depth; ++k) to[k * kPanel] = padding ? T{} : weights[from + k];
    }
  });
}

}  // namespace

void Matrix::pack(const void* weights) {
  if (type == WeightType::float32) return pack_as(*this, static_cast<const float*>(weights));
  pack_as(*this, static_cast<const uint16_t*>(weights));
}

void Matrix::unpack_row(const Kernels& kernels, Index output, float* out) const {
  for_each_slice([&](Index first, Index depth, const char* panels) {
    const Index start = output / kPanel * depth * kPanel + place(type, output % kPanel);
    const uint16_t* narrow = reinterpret_cast<const uint16_t*>(panels) + start;
    if (type == WeightType::float32) {
      const float* wide = reinterpret_cast<const float*>(panels) + start;
      for (Index k = 0; k < depth; ++k) out[first + k] = wide[k * kPanel];
    } else if (type == WeightType::float16) {
      Half halves[kSliceDepth];
      for (Index k = 0; k < depth; ++k) halves[k] = narrow[k * kPanel];
      kernels.widen(halves, out + first, depth);
    } else {
      for (Index k = 0; k < depth; ++k) {
        const uint32_t bits = uint32_t{narrow[k * kPanel]} << 16;
        std::memcpy(out + first + k, &bits, sizeof bits);
      }
    }
  });
}

}  // namespace kvrelay
