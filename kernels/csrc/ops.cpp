#include "ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kvrelay {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512vnni);
    found.push_back(&avx512);
  }
  // Every processor with these two also has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
#endif
  found.push_back(&baseline);
  return found;
}

Scratch& Ops::scratch() {
  thread_local const auto mine = std::make_unique<Scratch>();
  return *mine;
}

void Ops::load_input(const float* x, Index depth, const Matrix& matrix, Inputs& inputs, Index row) const {
  if (is_fixed_point(matrix.type)) kernels.quantize(x, depth, matrix.type, inputs, row);
  else std::memcpy(inputs.floats[row], x, depth * sizeof(float));
}

void Ops::embed(const Matrix& table, const int32_t* ids, Rows out) {
  for_each_row(out, [&](Index row) { table.unpack_row(kernels, ids[row], out[row]); });
}

void Ops::linear(Rows x, const Matrix& matrix, Rows out) {
  const Index batches = ceil_div(x.count, kSliceRows);
  for (Index batch = 0; batch < batches; ++batch) {
    const Index top = x.count * batch / batches, rows = x.count * (batch + 1) / batches - top;
    matrix.for_each_slice([&](Index first, Index depth, Index start) {
      for_each_row({nullptr, rows, depth}, [&](Index row) {
        load_input(x[top + row] + first, depth, matrix, *inputs_, row);
      });
      const LinearSlice slice = matrix.slice(*inputs_, rows, first, depth, start, {out[top], out.width, 0});
      const Index panels = is_fixed_point(matrix.type) ? 1 : kMaxStrip / kPanel;  // in a strip
      share(ceil_div(matrix.panels(), panels), depth * panels * kPanel, [&](Index strip, Index end) {
        kernels.linear(slice, strip * panels, std::min(end * panels, matrix.panels()), scratch());
      });
    });
  }
  out.data += matrix.outputs;
  for (const Matrix* part : matrix.joined) {
    linear(x, *part, out);
    out.data += part->outputs;
  }
}

void Ops::add_rms_norm(Rows residual, const float* delta, const float* weight, float eps, Rows out) {
  for_each_row(residual, [&](Index row) {
    if (delta) kernels.add(residual[row], delta + row * out.width, out.width);
    kernels.rms_norm(residual[row], weight, eps, out[row], out.width);
  });
}

void Ops::scale(Rows x, float factor) {
  for_each_row(x, [&](Index row) { kernels.scale(x[row], factor, x.width); });
}

void Ops::silu_mul(Rows gate_up, Rows out) {
  for_each_row(out, [&](Index row) {
    kernels.silu_mul(gate_up[row], gate_up[row] + out.width, out[row], out.width);
  });
}

void Ops::gelu_mul(Rows gate_up, Rows out) {
  for_each_row(out, [&](Index row) {
    kernels.gelu_mul(gate_up[row], gate_up[row] + out.width, out[row], out.width);
  });
}

void Ops::rotate_and_store(Rows qkv, Rows cos_sin, HeadNorms norms, const Paging& paging, int layer,
                           Rows q) {
  const int dim = paging.head_dim;
  for_each_row(qkv, [&](Index row) {
    const auto rotate = [&](const float* head, const float* norm, float* out) {
      if (norm) kernels.rms_norm(head, norm, norms.eps, out, dim);
      else if (cos_sin.width < dim) std::memcpy(out, head, dim * sizeof(float));
      kernels.rotate(norm ? out : head, cos_sin[row], out, cos_sin.width);
    };
    for (Index at = 0; at < q.width; at += dim) rotate(qkv[row] + at, norms.q, q[row] + at);
    for (int head = 0; head < paging.kv_heads; ++head) {
      const float* k = qkv[row] + q.width + head * dim;
      alignas(64) float key[kMaxHeadDim];
      rotate(k, norms.k, key);
      kernels.store_kv(key, k + paging.kv_heads * dim, paging.head(row, head, layer),
                       paging.positions[row]);
    }
  });
}

void Ops::attend(Rows q, const Paging& paging, int layer, int window, double scale, Rows out,
                 const float* sinks) {
  // Rounded as a division by sqrt(head_dim) is. Another rounding would change every answer's bits.
  const float base_2_scale = float(M_LOG2E) / float(1 / scale);
  const int dim = paging.head_dim, group = q.width / dim / paging.kv_heads;
  const int heads = std::min(group, kMaxQueries), most_tokens = kMaxQueries / heads;
  tasks_.clear();
  // From the last row down, so that a prompt's dearest tasks are claimed first.
  for (Index end = q.count, row; end > 0; end = row) {
    for (row = end - 1; row > 0 && end - row < most_tokens; --row) {
      if (paging.sequences[row - 1] != paging.sequences[row]) break;
    }
    for (int kv_head = 0; kv_head < paging.kv_heads; ++kv_head) {
      for (int head = 0; head < group; head += heads) {
        const Index at = Index{kv_head * group + head} * dim;
        tasks_.push_back({paging.head(row, kv_head, layer), q[row] + at, out[row] + at, q.width,
                          paging.positions + row, int(end - row), std::min(heads, group - head),
                          window, base_2_scale, sinks ? sinks + at / dim : nullptr});
      }
    }
  }
  // Adjacent tasks prefetch for each other, so many small ones go in threes.
  const bool many = Index(tasks_.size()) >= 16 * pool.threads();
  share(tasks_.size(), many ? kMinItemCost / 3 : kMinItemCost, [&](Index first, Index end) {
    kernels.attend(&tasks_[first], end - first, scratch());
  });
}

void Ops::keep_rows(Rows x, const int32_t* rows, Index count) {
  for (Index i = 0; i < count; ++i) std::memmove(x[i], x[rows[i]], x.width * sizeof(float));
}

}  // namespace kvrelay
