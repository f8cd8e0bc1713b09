// The arrays that cross from Python, and the check that refuses an argument.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <stdexcept>

namespace kvrelay {

namespace nb = nanobind;

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Floats = Array<float, 2>;
using Vector = Array<const float, 1>;
using Indices = Array<const int32_t, 1>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class A> auto data_or_null(const std::optional<A>& array) {
  return array ? array->data() : nullptr;
}

}  // namespace kvrelay
