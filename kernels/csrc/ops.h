// Whole operations: each is cut into items for the pool, which the chosen kernels compute.
// No cut changes a result. Shapes are trusted here; module.cpp has checked them.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"
#include "matrix.h"
#include "pool.h"

namespace kvrelay {

// A contiguous [count][width] array.
struct Rows {
  float* data;
  Index count, width;
  float* operator[](Index row) const { return data + row * width; }
};

// Where each row of a batch lives in the KV cache.
struct Paging {
  Half* cache;  // [block][kv head][layer][keys, values][block_size * head_dim]
  int kv_heads, layers, block_size, head_dim;
  const int32_t* tables;  // [sequence][table_width]
  Index table_width;
  const int32_t* sequences;  // [row]
  const int32_t* positions;  // [row]

  HeadCache head(Index row, int kv_head, int layer) const {
    const Index planes = Index{2} * block_size * head_dim;
    return {cache + (kv_head * layers + layer) * planes, tables + sequences[row] * table_width,
            kv_heads * layers * planes, block_size, head_dim};
  }
};

// See `StateLayout` in kv/layout.py, and `StatePlacement` in kernels/ops.py.
struct StatePaging {
  float* cache;  // [block][block_floats]
  Index block_floats, span_floats, layer_floats;
  int layers, heads, values, key_dim, value_dim, taps;
  const int32_t* bounds;  // [sequences + 1]
  Index sequences;
  const int32_t* lines;
  Index line_width;

  const int32_t* line(Index index) const { return lines + index * line_width; }
};

struct DeltaWeights {
  const float *conv, *a_log, *step_bias, *norm;
  float eps;
};

// Qwen3's norms of each query and key head. Null pointers mean none.
struct HeadNorms {
  const float *q, *k;
  float eps;
};

// See `Mixture` in kernels/ops.py.
struct Mixture {
  int chosen;
  bool normalized;
  int first_held, held;
  float limit;  // 0 for none

  // The floats that a row needs, with experts of this width.
  Index workspace_width(Index width, Index hidden) const;
};

// The instruction sets that this machine runs, fastest first.
std::vector<const Kernels*> supported_kernels();

class Ops {
 public:
  explicit Ops(const Kernels& kernels) : kernels(kernels) {}

  void embed(const Matrix& table, const int32_t* ids, Rows out);
  void linear(Rows x, const Matrix& matrix, Rows out);
  void add_rms_norm(Rows residual, const float* delta, const float* weight, float eps, Rows out);
  void scale(Rows x, float factor);
  void silu_mul(Rows gate_up, Rows out);
  void gelu_mul(Rows gate_up, Rows out);
  void rotate_and_store(Rows qkv, Rows cos_sin, HeadNorms norms, const Paging& paging, int layer,
                        Rows q);
  void attend(Rows q, const Paging& paging, int layer, int window, double scale, Rows out,
              const float* sinks);
  void keep_rows(Rows x, const int32_t* rows, Index count);
  void mix_experts(Rows x, Rows scores, const Matrix& gate_up, const Matrix& down, const Mixture& mixture,
                   float* workspace, Rows out);
  void add_gated(Rows x, Rows delta, const float* scores);
  void delta_net(Rows qkvz, Rows rates, const DeltaWeights& weights, const StatePaging& states, int layer,
                 Rows out);
  void split_gates(Rows gated, int head_dim, Rows qkv, Rows gates);
  void sigmoid_mul(Rows x, Rows gates);

  const Kernels& kernels;
  Pool pool;

 private:
  // Several items for each thread, so that a slow or absent thread's share goes to the others.
  static constexpr Index kItemsPerThread = 24;
  // An item that touches fewer elements than this is not worth handing to another thread.
  static constexpr Index kMinItemCost = 8192;

  // Calls work(first, end) over ranges that cover [0, count).
  template <class Work> void share(Index count, Index cost_of_one, Work work) {
    const Index most = pool.threads() == 1 ? 1 : pool.threads() * kItemsPerThread;
    const Index items = std::min({count, most, ceil_div(count * cost_of_one, kMinItemCost)});
    pool.run(items, [&](Index i) { work(count * i / items, count * (i + 1) / items); });
  }

  template <class Work> void for_each_row(Rows rows, Work work) {
    share(rows.count, rows.width, [&](Index first, Index end) {
      for (Index row = first; row < end; ++row) work(row);
    });
  }

  // The calling thread's.
  static Scratch& scratch();
  // Puts one slice of one row into the form in which `matrix` multiplies it.
  void load_input(const float* x, Index depth, const Matrix& matrix, Inputs& inputs, Index row) const;

  void sort_pairs(Rows scores, const Mixture& mixture);
  template <class Input> void multiply_pairs(Input input, const Matrix& stack, int experts, Rows out);

  const std::unique_ptr<Inputs> inputs_ = std::make_unique<Inputs>();
  std::vector<AttentionTask> tasks_;

  // For experts.cpp. Experts are numbered from this rank's first, and one that it lacks is -1.
  struct RoutedPair {
    int32_t row, expert;
  };
  struct Product {
    int expert;
    Index first_panel, end_panel;
  };
  std::vector<Choice> choices_;    // [row][chosen]
  std::vector<RoutedPair> pairs_;  // sorted by expert
  std::vector<Index> run_starts_;  // [expert]: its first pair
  std::vector<Product> products_;
};

}  // namespace kvrelay
