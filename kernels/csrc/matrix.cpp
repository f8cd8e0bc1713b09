#include "matrix.h"

#include <cmath>
#include <cstring>

namespace kvrelay {
namespace {

// Widens `n` elements, at most kSliceDepth, that are `stride` elements apart.
void widen(const Kernels& kernels, WeightType type, const char* from, Index stride, Index n, float* out) {
  const uint16_t* narrow = reinterpret_cast<const uint16_t*>(from);
  if (type == WeightType::float32) {
    for (Index k = 0; k < n; ++k) out[k] = reinterpret_cast<const float*>(from)[k * stride];
  } else if (type == WeightType::float16) {
    Half halves[kSliceDepth];
    for (Index k = 0; k < n; ++k) halves[k] = narrow[k * stride];
    kernels.widen(halves, out, n);
  } else {
    for (Index k = 0; k < n; ++k) {
      const uint32_t bits = uint32_t{narrow[k * stride]} << 16;
      std::memcpy(out + k, &bits, sizeof bits);
    }
  }
}

// The first weight of an output within a floating-point slice. For bf16, see BFloat16Row.
char* find_column(const Matrix& matrix, Index slice, Index depth, Index output) {
  constexpr int half = kPanel / 2;
  const Index column = output % kPanel;
  const Index place = matrix.type == WeightType::bfloat16 ? column % half * 2 + column / half : column;
  return matrix.storage + slice + output / kPanel * matrix.panel_bytes(depth) +
         place * element_bytes(matrix.type);
}

template <class T> void pack_floats(const Matrix& matrix, const T* weights) {
  matrix.for_each_slice([&](Index first, Index depth, Index slice) {
    for (Index output = 0; output < matrix.panels() * kPanel; ++output) {
      T* to = reinterpret_cast<T*>(find_column(matrix, slice, depth, output));
      const bool padding = output >= matrix.outputs;
      const Index from = output * matrix.inputs + first;
      for (Index k = 0; k < depth; ++k) to[k * kPanel] = padding ? T{} : weights[from + k];
    }
  });
}

// One output's part of a band.
template <class T> struct FixedColumn {
  FixedColumn(const Matrix& matrix, Index slice, Index depth, Index output) {
    char* band = matrix.storage + slice + output / kBand * matrix.panel_bytes(depth) / 2;
    step = reinterpret_cast<float*>(band) + output % kBand;
    first = reinterpret_cast<T*>(band + kBand * sizeof(float)) + output % kBand * 2;
  }
  T& operator[](Index k) const { return first[k / 2 * 2 * kBand + k % 2]; }

  float* step;
  T* first;
};

// NaN unless every weight is finite. `row` is padded with zeros to kSliceDepth.
float choose_step(WeightType type, const float* row) {
  constexpr int kWays = 8;
  double squares[kWays] = {}, total = 0;
  int32_t peak_bits = 0;
  for (int k = 0; k < kSliceDepth; k += kWays) {
    for (int i = 0; i < kWays; ++i) squares[i] += double{row[k + i]} * row[k + i];
  }
  for (int k = 0; k < kSliceDepth; ++k) {
    int32_t bits;
    std::memcpy(&bits, row + k, sizeof bits);
    peak_bits = std::max(peak_bits, bits & INT32_MAX);
  }
  for (double part : squares) total += part;
  if (!std::isfinite(total)) return NAN;
  float peak;
  std::memcpy(&peak, &peak_bits, sizeof peak);
  peak = std::max(peak, 1e-30f);
  if (type == WeightType::int8) return peak / 127;
  // With a power of two, a bf16 weight of at least 128 steps is exact: about nine in ten are.
  int exponent;
  std::frexp(std::max(peak / 32767.0, std::sqrt(total) / kInt16WeightNorm), &exponent);
  return std::ldexp(1.f, exponent);
}

template <class T>
void pack_fixed(const Kernels& kernels, const Matrix& matrix, const char* weights, WeightType source) {
  matrix.for_each_slice([&](Index first, Index depth, Index slice) {
    for (Index output = 0; output < matrix.panels() * kPanel; ++output) {
      float row[kSliceDepth] = {};
      if (output < matrix.outputs) {
        const Index from = (output * matrix.inputs + first) * element_bytes(source);
        widen(kernels, source, weights + from, 1, depth, row);
      }
      const FixedColumn<T> column(matrix, slice, depth, output);
      const float step = *column.step = choose_step(matrix.type, row);
      constexpr float kRounder = 0x1.8p23f;
      T steps[kSliceDepth] = {};
      if (!std::isnan(step)) {
        for (int k = 0; k < kSliceDepth; ++k) steps[k] = int(row[k] / step + kRounder - kRounder);
      }
      for (Index k = 0; k < depth; k += 2) std::memcpy(&column[k], steps + k, 2 * sizeof(T));
    }
  });
}

template <class T> void unpack_fixed(FixedColumn<T> column, Index depth, float* out) {
  for (Index k = 0; k < depth; ++k) out[k] = column[k] * *column.step;
}

}  // namespace

void Matrix::pack(const Kernels& kernels, const void* weights, WeightType source) {
  const char* bytes = static_cast<const char*>(weights);
  switch (type) {
    case WeightType::int16: return pack_fixed<int16_t>(kernels, *this, bytes, source);
    case WeightType::int8: return pack_fixed<int8_t>(kernels, *this, bytes, source);
    case WeightType::float32: return pack_floats(*this, static_cast<const float*>(weights));
    default: return pack_floats(*this, static_cast<const uint16_t*>(weights));
  }
}

void Matrix::unpack_row(const Kernels& kernels, Index output, float* out) const {
  for_each_slice([&](Index first, Index depth, Index slice) {
    if (type == WeightType::int16) {
      unpack_fixed<int16_t>({*this, slice, depth, output}, depth, out + first);
    } else if (type == WeightType::int8) {
      unpack_fixed<int8_t>({*this, slice, depth, output}, depth, out + first);
    } else {
      widen(kernels, type, find_column(*this, slice, depth, output), kPanel, depth, out + first);
    }
  });
}

}  // namespace kvrelay
