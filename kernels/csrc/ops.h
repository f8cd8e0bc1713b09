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

// Qwen3's norms of each query and key head. Null pointers mean none.
struct HeadNorms {
  const float *q, *k;
  float eps;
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

  const Kernels& kernels;
  Pool pool;

 private:
  template <class Work> void share(Index count, Index cost_of_one, Work work);
  template <class Work> void for_each_row(Rows rows, Work work);

  const std::unique_ptr<Inputs> inputs_ = std::make_unique<Inputs>();
  std::vector<AttentionTask> tasks_;
};

}  // namespace kvrelay
