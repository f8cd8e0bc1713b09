// A matrix as Python makes and holds it. Every size is checked here, before `Matrix` trusts it.
#pragma once

#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "ops.h"

namespace kvrelay {

using Bytes = Array<const uint8_t, 2>;

// A shape and a type, with no memory yet.
struct Layout : Matrix {
  Layout(Index outputs, Index inputs, WeightType type, std::optional<Grouping> groups)
      : Matrix{outputs, inputs, type, groups.value_or(Grouping{})} {
    require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
    require(groups.has_value() == is_quantized(type), "quantized weights need groups, and no others do");
    if (!groups) return;
    const auto [scale_type, count, size, tables] = grouping;
    require(scale_type <= WeightType::float32 && count > 0 && size > 0 && tables >= 0, "bad groups");
    require(tables || (ceil_div(inputs, size) == count && (count == 1 || size % 8 == 0)),
            "the groups do not match the inputs");
  }

  template <class Memory> Matrix placed(const Memory& memory) const {
    require(Index(memory.size()) >= bytes(), "the packed weights do not fit in their memory");
    Matrix matrix = *this;
    matrix.storage = reinterpret_cast<char*>(const_cast<uint8_t*>(memory.data()));
    return matrix;
  }

  void pack_floats(Array<uint8_t, 1> memory, Index first_output, Bytes weights, WeightType source) const {
    const bool convertible =
        type == WeightType::int8 || source == (type == WeightType::int16 ? WeightType::bfloat16 : type);
    require(convertible && source <= WeightType::float32, "these weights cannot be packed as that type");
    require_rows(weights, first_output, weights.shape(0), inputs * element_bytes(source));
    Matrix matrix = placed(memory);
    nb::gil_scoped_release unlocked;
    matrix.pack(*supported_kernels()[0], weights.data(), source, first_output, weights.shape(0));
  }

  void pack_codes(Array<uint8_t, 1> memory, Index first_output, Bytes codes, Bytes scales,
                  std::optional<Bytes> zeros) const {
    require(is_quantized(type) && zeros.has_value() == (type == WeightType::int4),
            "these weights cannot be packed as that type");
    const Index count = codes.shape(0), row_bytes = ceil_div(inputs * word_bytes(type), word_inputs(type));
    require_rows(codes, first_output, count, row_bytes);
    require_rows(scales, first_output, count, grouping.count * element_bytes(grouping.scale_type));
    if (zeros) require_rows(*zeros, first_output, count, grouping.count);
    Matrix matrix = placed(memory);
    nb::gil_scoped_release unlocked;
    matrix.pack({codes.data(), scales.data(), data_or_null(zeros), count, row_bytes}, first_output);
  }

  void pack_tables(Array<uint8_t, 1> memory, Index first, Array<const int32_t, 2> rows) const {
    require(first >= 0 && first <= grouping.tables - Index(rows.shape(0)) && Index(rows.shape(1)) == inputs,
            "the tables do not match the matrix");
    std::copy_n(rows.data(), rows.size(), placed(memory).tables() + first * inputs);
  }

 private:
  void require_rows(const Bytes& rows, Index first_output, Index count, Index row_bytes) const {
    require(first_output >= 0 && first_output <= outputs - count && Index(rows.shape(0)) == count &&
                Index(rows.shape(1)) == row_bytes,
            "the weights do not match the matrix");
  }
};

// `memory` holds the packed weights, and may be read-only.
struct OwnedMatrix : Matrix {
  OwnedMatrix(const Layout& layout, std::optional<Vector> biases, Array<const uint8_t, 1> memory)
      : Matrix(layout.placed(memory)), memory(memory) {
    require(!biases || Index(biases->size()) == outputs, "the bias does not match the weights");
    if (biases) bias.assign(biases->data(), biases->data() + outputs);
    const auto is_group = [&](int32_t group) { return group >= 0 && group < grouping.count; };
    require(std::all_of(tables(), tables() + grouping.tables * inputs, is_group), "an input has no group");
  }

  OwnedMatrix join(const std::vector<const OwnedMatrix*>& others) const {
    OwnedMatrix whole = *this;
    for (const OwnedMatrix* part : others) {
      require(part && part->inputs == inputs && part->joined.empty(), "these matrices cannot be joined");
      whole.joined.push_back(part);
      whole.alive.push_back(nb::find(*part));
    }
    return whole;
  }

  Index joined_outputs() const {
    Index total = outputs;
    for (const Matrix* part : joined) total += part->outputs;
    return total;
  }

  bool stacks(Index experts) const { return joined.empty() && (!grouping.tables || grouping.tables == experts); }

  Array<const uint8_t, 1> memory;
  std::vector<nb::object> alive;
};

inline void bind_matrices(nb::module_& module) {
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };

  nb::enum_<WeightType>(module, "WeightType")
      .value("bfloat16", WeightType::bfloat16)
      .value("float16", WeightType::float16)
      .value("float32", WeightType::float32)
      .value("int16", WeightType::int16)
      .value("int8", WeightType::int8)
      .value("fp8", WeightType::fp8)
      .value("fp4", WeightType::fp4)
      .value("int4", WeightType::int4);

  nb::class_<Grouping>(module, "Grouping").def(nb::init<WeightType, Index, Index, Index>());

  nb::class_<Layout>(module, "Layout")
      .def(nb::init<Index, Index, WeightType, std::optional<Grouping>>(), nb::arg("outputs"), nb::arg("inputs"),
           exact("type"), nb::arg("grouping").none())
      .def("bytes", [](const Layout& layout) { return layout.bytes(); })
      .def("pack_floats", &Layout::pack_floats, exact("memory"), nb::arg("first_output"), exact("weights"),
           exact("source"))
      .def("pack_codes", &Layout::pack_codes, exact("memory"), nb::arg("first_output"), exact("codes"),
           exact("scales"), exact("zeros").none())
      .def("pack_tables", &Layout::pack_tables, exact("memory"), nb::arg("first"), exact("tables"));

  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::init<const Layout&, std::optional<Vector>, Array<const uint8_t, 1>>(), nb::arg("layout"),
           exact("bias").none(), exact("memory"))
      .def("join", &OwnedMatrix::join);
}

}  // namespace kvrelay
