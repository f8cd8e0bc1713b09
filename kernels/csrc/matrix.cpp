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

template <class T> void pack_floats(const Matrix& matrix, const T* weights, Index first_output, Index count) {
  matrix.for_each_slice([&](Index first, Index depth, Index slice) {
    for (Index row = 0; row < count; ++row) {
      T* to = reinterpret_cast<T*>(find_column(matrix, slice, depth, first_output + row));
      for (Index k = 0; k < depth; ++k) to[k * kPanel] = weights[row * matrix.inputs + first + k];
    }
  });
}

// Spreads `bytes` over words that are a row of a panel apart. The last word may be partial.
template <Index WordBytes> void spread_words(const uint8_t* from, Index bytes, char* to) {
  Index at = 0;
  for (; at + WordBytes <= bytes; at += WordBytes) std::memcpy(to + at * kPanel, from + at, WordBytes);
  if (at < bytes) std::memcpy(to + at * kPanel, from + at, bytes - at);
}

// One output's part of a fixed-point slice.
struct FixedColumn {
  FixedColumn(const Matrix& matrix, Index slice, Index depth, Index output) {
    const Index columns = matrix.panels() * kPanel, band_words = ceil_div(depth, 8) * kOctetWords;
    float* steps = reinterpret_cast<float*>(matrix.storage + slice);
    step = steps + output;
    crossings = matrix.type == WeightType::int8 ? reinterpret_cast<int32_t*>(step + columns) : nullptr;
    uint16_t* planes = reinterpret_cast<uint16_t*>(steps + (crossings ? 2 : 1) * columns);
    first = planes + output / kBand * band_words + output % kBand * 2;
    plane_words = columns / kBand * band_words;
  }

  // The word of this plane that has a part in input k.
  uint16_t& word(int plane, Index k) const { return first[plane * plane_words + k / 8 * kOctetWords + k % 2]; }

  float* step;
  int32_t* crossings;
  uint16_t* first;
  Index plane_words;
};

template <class To, class From> To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// NaN unless every weight is finite. `row` is padded with zeros to kSliceDepth.
float choose_step(WeightType type, const float* row) {
  constexpr int kWays = 8;
  double squares[kWays] = {}, total = 0;
  int32_t peak_bits = 0;
  for (int k = 0; k < kSliceDepth; k += kWays) {
    for (int i = 0; i < kWays; ++i) squares[i] += double{row[k + i]} * row[k + i];
  }
  for (int k = 0; k < kSliceDepth; ++k) peak_bits = std::max(peak_bits, bits_as<int32_t>(row[k]) & INT32_MAX);
  for (double part : squares) total += part;
  if (!std::isfinite(total)) return NAN;
  const float peak = std::max(bits_as<float>(peak_bits), 1e-30f);
  if (type == WeightType::int8) return peak / 127;
  // With a power of two, a bf16 weight of at least 128 steps is exact: about nine in ten are.
  int exponent;
  std::frexp(std::max(double{peak} / kInt16Peak, std::sqrt(total) / kInt16WeightNorm), &exponent);
  return std::ldexp(1.f, exponent);
}

// `row` is padded with zeros to kSliceDepth.
void pack_column(WeightType type, const float* row, Index depth, const FixedColumn& column) {
  constexpr float kRounder = 0x1.8p23f;
  const float step = *column.step = choose_step(type, row);
  uint16_t bytes[kSliceDepth] = {}, nibbles[kSliceDepth] = {};
  if (std::isnan(step)) {
    // The step alone makes the outputs NaN.
  } else if (type == WeightType::int8) {
    for (int k = 0; k < kSliceDepth; ++k) bytes[k] = int(row[k] / step + kRounder - kRounder) & 0xff;
  } else {
    for (int k = 0; k < kSliceDepth; ++k) {
      const int32_t bits = bits_as<int32_t>(row[k] / step + kRounder - kRounder);
      const int32_t size = bits & INT32_MAX, shift = std::max(0, (size >> 23) - 127 - 7);
      bytes[k] = int(bits_as<float>(size - (shift << 23)));
      nibbles[k] = shift | (bits >> 28 & 8);
    }
  }
  if (column.crossings) {
    int32_t sum = 0;
    for (int k = 0; k < kSliceDepth; k += 4) {
      sum += int8_t(bytes[k]) * int8_t(bytes[k + 2]) + int8_t(bytes[k + 1]) * int8_t(bytes[k + 3]);
    }
    *column.crossings = sum;
  }
  for (Index octet = 0; octet < depth; octet += 8) {
    for (Index k = octet; k < octet + 2; ++k) {
      column.word(0, k) = bytes[k] | bytes[k + 2] << 8;
      column.word(1, k) = bytes[k + 4] | bytes[k + 6] << 8;
      if (type == WeightType::int16) {
        column.word(2, k) = nibbles[k] | nibbles[k + 4] << 4 | nibbles[k + 2] << 8 | nibbles[k + 6] << 12;
      }
    }
  }
}

void unpack_column(WeightType type, const FixedColumn& column, Index depth, float* out) {
  for (Index k = 0; k < depth; ++k) {
    const int plane = k / 4 % 2, place = k / 2 % 2 * 8;
    const uint8_t byte = column.word(plane, k) >> place;
    int steps = int8_t(byte);
    if (type == WeightType::int16) {
      const int nibble = column.word(2, k) >> (place + 4 * plane);
      steps = (nibble & 8 ? -1 : 1) * (byte << (nibble & 7));
    }
    out[k] = steps * *column.step;
  }
}

}  // namespace

void Matrix::pack(const Kernels& kernels, const void* weights, WeightType source, Index first_output,
                  Index count) {
  if (type == WeightType::float32) return pack_floats(*this, static_cast<const float*>(weights), first_output, count);
  if (!is_fixed_point(type)) return pack_floats(*this, static_cast<const uint16_t*>(weights), first_output, count);
  for_each_slice([&](Index first, Index depth, Index slice) {
    for (Index i = 0; i < count; ++i) {
      float row[kSliceDepth] = {};
      const Index from = (i * inputs + first) * element_bytes(source);
      widen(kernels, source, static_cast<const char*>(weights) + from, 1, depth, row);
      pack_column(type, row, depth, {*this, slice, depth, first_output + i});
    }
  });
}

void Matrix::pack(const QuantizedRows& rows, Index first_output) {
  const Index per_byte = word_inputs(type) / word_bytes(type), scale_bytes = element_bytes(grouping.scale_type);
  const auto spread = type == WeightType::fp8 ? spread_words<2> : spread_words<4>;
  for (Index i = 0; i < rows.count; ++i) {
    const Index panel = (first_output + i) / kPanel, column = (first_output + i) % kPanel;
    for_each_slice([&](Index first, Index depth, Index slice) {
      spread(rows.codes + i * rows.row_bytes + first / per_byte, ceil_div(depth, per_byte),
             storage + slice + panel * panel_bytes(depth) + column * word_bytes(type));
    });
    char* record = storage + slices_bytes() + panel * grouping.count * record_bytes();
    for (Index at = i * grouping.count; at < (i + 1) * grouping.count; ++at, record += record_bytes()) {
      std::memcpy(record + column * scale_bytes, rows.scales + at * scale_bytes, scale_bytes);
      if (rows.zeros) record[kPanel * scale_bytes + column] = rows.zeros[at];
    }
  }
}

void Matrix::unpack_row(const Kernels& kernels, Index output, float* out) const {
  for_each_slice([&](Index first, Index depth, Index slice) {
    if (is_fixed_point(type)) {
      unpack_column(type, {*this, slice, depth, output}, depth, out + first);
    } else {
      widen(kernels, type, find_column(*this, slice, depth, output), kPanel, depth, out + first);
    }
  });
}

}  // namespace kvrelay
