// The Python module. Every shape and index is checked here, before any kernel trusts it.
//
// A call only queues its op, and `run` executes the queue. So a forward pass gives up the GIL once,
// and never waits for it between two kernels.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <climits>
#include <stdexcept>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "neighbours.h"
#include "ops.h"
#include "owned_matrix.h"

namespace kvrelay {
namespace {

Rows rows_of(const Floats& array) {
  return {array.data(), Index(array.shape(0)), Index(array.shape(1))};
}

void require_shape(const Floats& array, Index count, Index width) {
  require(rows_of(array).count == count && rows_of(array).width == width, "shapes do not match");
}

struct OwnedPaging : Paging {
  OwnedPaging(Array<Half, 6> pool, Array<const int32_t, 2> block_tables, Indices row_sequences,
              Indices row_positions)
      : Paging{pool.data(),          int(pool.shape(1)),  int(pool.shape(2)),
               int(pool.shape(4)),   int(pool.shape(5)),  block_tables.data(),
               Index(block_tables.shape(1)), row_sequences.data(), row_positions.data()},
        rows(row_positions.size()),
        arrays(pool, block_tables, row_sequences, row_positions) {
    require(pool.size() > 0 && pool.shape(3) == 2, "the cache has the wrong shape");
    require(head_dim % 2 == 0 && head_dim <= kMaxHeadDim, "the head size is not supported");
    require(Index(row_sequences.size()) == rows, "each row needs a sequence and a position");
    for (size_t i = 0; i < block_tables.size(); ++i) {
      require(size_t(tables[i]) < pool.shape(0), "a block is outside the pool");
    }
    for (Index row = 0; row < rows; ++row) {
      require(size_t(sequences[row]) < block_tables.shape(0), "a sequence has no block table");
      require(positions[row] >= 0 && positions[row] / block_size < table_width,
              "a position is outside its block table");
      require(row == 0 || sequences[row] != sequences[row - 1] || positions[row] > positions[row - 1],
              "a sequence's positions must ascend");
    }
  }

  void require_queries(const Floats& q, int layer) const {
    require(layer >= 0 && layer < layers, "no such layer");
    require(rows_of(q).count == rows && q.shape(1) > 0 && q.shape(1) % (kv_heads * head_dim) == 0,
            "the queries do not match the cache");
  }

  Index rows;
  std::tuple<Array<Half, 6>, Array<const int32_t, 2>, Indices, Indices> arrays;
};

struct OwnedStates : StatePaging {
  OwnedStates(Floats pool, Index span_floats, Index layer_floats, int layers, int heads, int values,
              int key_dim, int value_dim, int taps, Indices line_bounds, Array<const int32_t, 2> all_lines)
      : StatePaging{pool.data(), Index(pool.shape(1)), span_floats, layer_floats, layers, heads, values,
                    key_dim, value_dim, taps, line_bounds.data(), Index(line_bounds.size()) - 1,
                    all_lines.data(), Index(all_lines.shape(1))},
        arrays(pool, line_bounds, all_lines) {
    const Index width = Index{values} * value_dim;
    require(std::min({layers, heads, values, key_dim, value_dim, taps}) > 0 && span_floats > 0 &&
                heads * span_floats <= block_floats &&
                layer_floats >= width * key_dim + (taps - 1) * (2 * key_dim + width) &&
                (line_width - 1) * span_floats >= layers * layer_floats,
            "the state does not fit its blocks");
    require(sequences >= 0 && bounds[0] == 0 && std::is_sorted(bounds, bounds + sequences + 1) &&
                size_t(bounds[sequences]) <= all_lines.shape(0),
            "a sequence's lines are missing");
    for (Index index = 0; index < bounds[sequences]; ++index) {
      const int32_t* blocks = line(index) + 1;
      require(*line(index) >= rows, "the lines' rows must ascend");
      rows = *line(index);
      for (Index i = 0; i < line_width - 1 && *blocks >= 0; ++i) {
        require(size_t(blocks[i]) < pool.shape(0), "a block is outside the pool");
      }
    }
  }

  Index rows = 0;
  std::tuple<Floats, Indices, Array<const int32_t, 2>> arrays;
};

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this machine does not run " + name);
}

// Each queued closure keeps its arguments alive, so the queue is cleared only under the GIL.
class Queue {
 public:
  explicit Queue(const std::string& instruction_set) : ops_(kernels_named(instruction_set)) {}

  void embed(const OwnedMatrix& table, Indices ids, Floats out) {
    require(table.joined.empty() && !is_quantized(table.type), "an embedding cannot be quantized or joined");
    require_shape(out, ids.size(), table.inputs);
    for (size_t i = 0; i < ids.size(); ++i) {
      require(ids(i) >= 0 && ids(i) < table.outputs, "a token is outside the vocabulary");
    }
    queue_.push_back([=, &table, alive = nb::find(table)] {
      ops_.embed(table, ids.data(), rows_of(out));
    });
  }

  void linear(Floats x, const OwnedMatrix& matrix, Floats out) {
    require_shape(x, out.shape(0), matrix.inputs);
    require_shape(out, x.shape(0), matrix.joined_outputs());
    queue_.push_back([=, &matrix, alive = nb::find(matrix)] {
      ops_.linear(rows_of(x), matrix, rows_of(out));
    });
  }

  void add_rms_norm(Floats residual, std::optional<Floats> delta, Vector weight, float eps,
                    Floats out) {
    require_shape(residual, out.shape(0), weight.size());
    require_shape(out, out.shape(0), weight.size());
    if (delta) require_shape(*delta, out.shape(0), weight.size());
    queue_.push_back([=] {
      ops_.add_rms_norm(rows_of(residual), data_or_null(delta), weight.data(), eps, rows_of(out));
    });
  }

  void scale(Floats x, float factor) {
    queue_.push_back([=] { ops_.scale(rows_of(x), factor); });
  }

  void silu_mul(Floats gate_up, Floats out) {
    require_shape(gate_up, out.shape(0), 2 * out.shape(1));
    queue_.push_back([=] { ops_.silu_mul(rows_of(gate_up), rows_of(out)); });
  }

  void gelu_mul(Floats gate_up, Floats out) {
    require_shape(gate_up, out.shape(0), 2 * out.shape(1));
    queue_.push_back([=] { ops_.gelu_mul(rows_of(gate_up), rows_of(out)); });
  }

  void rotate_and_store(Floats qkv, Floats cos_sin, std::optional<Vector> q_norm,
                        std::optional<Vector> k_norm, float eps, const OwnedPaging& paging,
                        int layer, Floats q) {
    paging.require_queries(q, layer);
    require_shape(qkv, paging.rows, q.shape(1) + 2 * paging.kv_heads * paging.head_dim);
    require_shape(cos_sin, paging.rows, cos_sin.shape(1));
    require(cos_sin.shape(1) % 2 == 0 && int(cos_sin.shape(1)) <= paging.head_dim,
            "the angles do not match the heads");
    for (const auto& norm : {q_norm, k_norm}) {
      require(!norm || int(norm->size()) == paging.head_dim, "a norm does not match the heads");
    }
    queue_.push_back([=, &paging, alive = nb::find(paging)] {
      const HeadNorms norms{data_or_null(q_norm), data_or_null(k_norm), eps};
      ops_.rotate_and_store(rows_of(qkv), rows_of(cos_sin), norms, paging, layer, rows_of(q));
    });
  }

  void attend(Floats q, const OwnedPaging& paging, int layer, std::optional<int> window,
              double scale, Floats out, std::optional<Vector> sinks) {
    paging.require_queries(q, layer);
    require_shape(out, q.shape(0), q.shape(1));
    require(window.value_or(1) > 0, "a window must hold a position");
    require(!sinks || sinks->size() * paging.head_dim == q.shape(1), "the sinks do not match the heads");
    queue_.push_back([=, &paging, alive = nb::find(paging)] {
      ops_.attend(rows_of(q), paging, layer, window.value_or(INT_MAX), scale, rows_of(out),
                  data_or_null(sinks));
    });
  }

  void keep_rows(Floats x, Indices rows) {
    for (size_t i = 0; i < rows.size(); ++i) {
      require(size_t(rows(i)) < x.shape(0) && (i == 0 || rows(i) > rows(i - 1)),
              "rows must ascend within the array");
    }
    queue_.push_back([=] { ops_.keep_rows(rows_of(x), rows.data(), rows.size()); });
  }

  void mix_experts(Floats x, Floats scores, const OwnedMatrix& gate_up, const OwnedMatrix& down,
                   Mixture mixture, Floats workspace, Floats out) {
    const Index rows = x.shape(0), hidden = x.shape(1), experts = scores.shape(1), width = down.inputs;
    require(mixture.chosen > 0 && mixture.chosen <= experts && mixture.first_held >= 0 &&
                mixture.held > 0 && mixture.held <= experts - mixture.first_held,
            "the mixture does not match the scores");
    require(gate_up.inputs == hidden && gate_up.outputs == mixture.held * 2 * width &&
                down.outputs == mixture.held * hidden && gate_up.stacks(mixture.held) && down.stacks(mixture.held),
            "the experts do not match the mixture");
    require(Index(workspace.size()) >= rows * mixture.workspace_width(width, hidden),
            "the workspace is too small");
    require_shape(scores, rows, experts);
    require_shape(out, rows, hidden);
    queue_.push_back([=, &gate_up, &down, alive = std::pair(nb::find(gate_up), nb::find(down))] {
      ops_.mix_experts(rows_of(x), rows_of(scores), gate_up, down, mixture, workspace.data(), rows_of(out));
    });
  }

  void add_gated(Floats x, Floats delta, Floats scores) {
    require_shape(delta, x.shape(0), x.shape(1));
    require_shape(scores, x.shape(0), 1);
    queue_.push_back([=] { ops_.add_gated(rows_of(x), rows_of(delta), scores.data()); });
  }

  void delta_net(Floats qkvz, Floats rates, Floats conv, Vector a_log, Vector step_bias, Vector norm,
                 float eps, const OwnedStates& states, int layer, Floats out) {
    const Index values = Index{states.heads} * states.values, width = values * states.value_dim;
    const Index channels = Index{2} * states.heads * states.key_dim + width;
    require(layer >= 0 && layer < states.layers, "no such layer");
    require_shape(qkvz, states.rows, channels + width);
    require_shape(rates, states.rows, 2 * values);
    require_shape(conv, states.taps, channels);
    require_shape(out, states.rows, width);
    require(Index(a_log.size()) == values && Index(step_bias.size()) == values &&
                int(norm.size()) == states.value_dim,
            "the weights do not match the state");
    queue_.push_back([=, &states, alive = nb::find(states)] {
      const DeltaWeights weights{conv.data(), a_log.data(), step_bias.data(), norm.data(), eps};
      ops_.delta_net(rows_of(qkvz), rows_of(rates), weights, states, layer, rows_of(out));
    });
  }

  void split_gates(Floats gated, int head_dim, Floats qkv, Floats gates) {
    require(head_dim > 0 && gates.shape(1) % head_dim == 0 && gates.shape(1) <= qkv.shape(1),
            "the gates do not match the heads");
    require_shape(gated, qkv.shape(0), qkv.shape(1) + gates.shape(1));
    require_shape(gates, qkv.shape(0), gates.shape(1));
    queue_.push_back([=] { ops_.split_gates(rows_of(gated), head_dim, rows_of(qkv), rows_of(gates)); });
  }

  void sigmoid_mul(Floats x, Floats gates) {
    require_shape(gates, x.shape(0), x.shape(1));
    queue_.push_back([=] { ops_.sigmoid_mul(rows_of(x), rows_of(gates)); });
  }

  void share_cores(Array<int64_t, 1> slots, int own, int cores) {
    require(own >= 0 && size_t(own) < slots.size() && cores > 0, "no such slot, or no core");
    slots_ = slots;
    neighbours_.emplace(reinterpret_cast<Neighbours::Slot*>(slots.data()), slots.size(), own, cores);
  }

  // Returns how many threads the last op had.
  int run(int threads) {
    require(threads > 0, "at least one thread is needed");
    const auto queued = std::exchange(queue_, {});
    nb::gil_scoped_release unlocked;
    ops_.pool.resize(threads);
    const Pool::Step step(ops_.pool);
    for (const auto& op : queued) {
      if (neighbours_) ops_.pool.limit(neighbours_->claim());
      op();
    }
    if (neighbours_) neighbours_->release();
    return ops_.pool.threads();
  }

  void clear() {
    queue_.clear();
    converted_.clear();
  }

  // Binds an op so that it converts each of its arrays of rows only once in a queue. A forward pass
  // gives the same few to hundreds of ops, and a conversion costs more than all the rest of a call.
  template <class... Args> static auto bind(void (Queue::*op)(Args...)) {
    return [op](Queue& queue, std::conditional_t<std::is_same_v<Args, Floats>, nb::handle, Args>... args) {
      (queue.*op)(queue.convert(args)...);
    };
  }

 private:
  template <class T> const T& convert(const T& argument) { return argument; }

  Floats convert(nb::handle array) {
    auto& [alive, floats] = converted_[array.ptr()];
    alive = nb::borrow(array);
    if (!floats.is_valid() && !nb::try_cast(array, floats, false)) {
      throw nb::type_error("rows must be a contiguous, writable, two-dimensional array of float32");
    }
    return floats;
  }

  Ops ops_;
  std::vector<std::function<void()>> queue_;
  std::unordered_map<PyObject*, std::pair<nb::object, Floats>> converted_;
  Array<int64_t, 1> slots_;
  std::optional<Neighbours> neighbours_;
};

}  // namespace
}  // namespace kvrelay

NB_MODULE(_cpu, module) {
  using namespace kvrelay;
  // A converted array would be a copy, made before the ops ahead in the queue have filled it.
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };

  // A worker may exit while its compute thread still holds the model.
  nb::set_leak_warnings(false);

  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("burn", [](const std::string& name, bool fixed_point, Index rounds) {
    nb::gil_scoped_release unlocked;
    return kernels_named(name).burn(rounds, fixed_point);
  });
  module.def("drain", [](const std::string& name, bool prefetching, Array<const uint8_t, 1> memory) {
    nb::gil_scoped_release unlocked;
    return kernels_named(name).drain(memory.data(), memory.size(), prefetching);
  });

  bind_matrices(module);

  nb::class_<OwnedPaging>(module, "Paging")
      .def(nb::init<Array<Half, 6>, Array<const int32_t, 2>, Indices, Indices>(), exact("cache"),
           exact("tables"), exact("sequences"), exact("positions"));

  nb::class_<Mixture>(module, "Mixture").def(nb::init<int, bool, int, int, float>());

  nb::class_<OwnedStates>(module, "States")
      .def(nb::init<Floats, Index, Index, int, int, int, int, int, int, Indices, Array<const int32_t, 2>>(),
           exact("cache"), nb::arg("span_floats"), nb::arg("layer_floats"), nb::arg("layers"),
           nb::arg("heads"), nb::arg("values"), nb::arg("key_dim"), nb::arg("value_dim"), nb::arg("taps"),
           exact("bounds"), exact("lines"));

  nb::class_<Queue>(module, "Queue")
      .def(nb::init<const std::string&>())
      .def("embed", &Queue::embed, exact("table"), exact("ids"), exact("out"))
      .def("linear", Queue::bind(&Queue::linear), exact("x"), exact("matrix"), exact("out"))
      .def("add_rms_norm", Queue::bind(&Queue::add_rms_norm), exact("residual"), exact("delta").none(),
           exact("weight"), nb::arg("eps"), exact("out"))
      .def("scale", Queue::bind(&Queue::scale), exact("x"), nb::arg("factor"))
      .def("silu_mul", Queue::bind(&Queue::silu_mul), exact("gate_up"), exact("out"))
      .def("gelu_mul", Queue::bind(&Queue::gelu_mul), exact("gate_up"), exact("out"))
      .def("rotate_and_store", Queue::bind(&Queue::rotate_and_store), exact("qkv"), exact("cos_sin"),
           exact("q_norm").none(), exact("k_norm").none(), nb::arg("eps"), exact("paging"),
           exact("layer"), exact("q"))
      .def("attend", Queue::bind(&Queue::attend), exact("q"), exact("paging"), exact("layer"),
           exact("window").none(), nb::arg("scale"), exact("out"), exact("sinks").none() = nb::none())
      .def("keep_rows", &Queue::keep_rows, exact("x"), exact("rows"))
      .def("mix_experts", Queue::bind(&Queue::mix_experts), exact("x"), exact("scores"), exact("gate_up"),
           exact("down"), exact("mixture"), exact("workspace"), exact("out"))
      .def("add_gated", Queue::bind(&Queue::add_gated), exact("x"), exact("delta"), exact("scores"))
      .def("delta_net", Queue::bind(&Queue::delta_net), exact("qkvz"), exact("rates"), exact("conv"),
           exact("a_log"), exact("step_bias"), exact("norm"), nb::arg("eps"), exact("states"),
           exact("layer"), exact("out"))
      .def("split_gates", Queue::bind(&Queue::split_gates), exact("gated"), nb::arg("head_dim"),
           exact("qkv"), exact("gates"))
      .def("sigmoid_mul", Queue::bind(&Queue::sigmoid_mul), exact("x"), exact("gates"))
      .def("share_cores", &Queue::share_cores, exact("slots"), nb::arg("own"), nb::arg("cores"))
      .def("run", &Queue::run, nb::arg("threads"))
      .def("clear", &Queue::clear);
}
