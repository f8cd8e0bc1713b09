// Paged causal attention with a running softmax, for prefill and decode alike.
//
// A query is one head of one token. Its context is cut into segments at multiples of kSegment, and
// positions that it must not see add exactly nothing. So its result does not depend on the queries
// beside it, nor on how the context is cut into blocks.
#pragma once

#include "rowwise.h"
#include "tile.h"

namespace kvrelay {
namespace {

class Attention {
 public:
  Attention(const AttentionTask& task, AttentionScratch& scratch)
      : task_(task),
        cache_(task.cache),
        s_(scratch),
        queries_(task.tokens * task.heads),
        dim_(cache_.head_dim),
        block_(cache_.block_size),
        end_(task.positions[task.tokens - 1] + 1),
        direct_(queries_ <= kTileRows && block_ % kHalfPanel == 0 && dim_ % kPanel == 0) {}

  void run() {
    start();
    const int first = s_.begin[0] / kSegment * kSegment;
    prefetch_keys(first);
    for (int segment = first; segment < end_; segment += kSegment) {
      const int length = lesser(kSegment, end_ - segment);
      for (int p = 0; p < length; p += kPanel) score(segment, p);
      for (int query = 0; query < queries_; ++query) soften(query, segment, length);
      find_values(segment, length);
      for (int d = 0; d < dim_; d += kPanel) mix(segment, length, d);
    }
    finish();
  }

 private:
  static constexpr int kQueryStride = sizeof(AttentionScratch::q[0]) / sizeof(float);
  static constexpr int kScoreStride = sizeof(AttentionScratch::scores[0]) / sizeof(float);
  static_assert(kSegment <= kMaxHeadDim, "the scratch panel also holds a segment's values");

  Index offset(int query) const {
    return query / task_.heads * task_.stride + query % task_.heads * dim_;
  }

  const Half* block_at(int position) const {
    return cache_.base + cache_.table[position / block_] * cache_.block_stride;
  }

  void start() {
    const float scale = kLog2E / __builtin_sqrtf(dim_);  // scores are in base 2
    for (int query = 0; query < queries_; ++query) {
      const float* q = task_.q + offset(query);
      for (int d = 0; d < dim_; d += kLanes) {
        store(s_.q[query] + d, load(q + d, dim_ - d) * scale);
        store(s_.out[query] + d, Vec{});
      }
      store(s_.sum[query], Sum16{});
      s_.max[query] = -__FLT_MAX__;
      s_.end[query] = task_.positions[query / task_.heads] + 1;
      s_.begin[query] = greater(0, s_.end[query] - task_.window);
    }
  }

  // Later segments' keys are prefetched by `mix`, and all values by `score`.
  void prefetch_keys(int segment) const {
    for (int p = segment; p < lesser(end_, segment + kSegment); p += kHalfPanel) {
      const Half* keys = block_at(p) + p % block_ * dim_;
      for (int i = 0; i < kHalfPanel * dim_; i += 32) prefetch(keys + i);
    }
  }

  // scores[query][p...] = q . k, for a panel of keys. Keys past the end give garbage, never read.
  void score(int segment, int p) {
    const int position = segment + p;
    if (!direct_) widen_keys(position);
    for_each_tile(queries_, [&](int first, int rows) {
      if (s_.end[first + rows - 1] <= position) return;
      for (int c = 0; c < kHalfPanel; c += kLanes) {
        float* scores = s_.scores[first] + p + c;
        const auto keep = [=](int r, Strip sum) {
          store(scores + r * kScoreStride, sum.low);
          store(scores + r * kScoreStride + kHalfPanel, sum.high);
        };
        if (direct_) {
          const int second = position + kHalfPanel < end_ ? position + kHalfPanel : position;
          const Half* low = block_at(position) + position % block_ + c;
          const Half* high = block_at(second) + second % block_ + c;
          const Index stride = block_, to_values = block_ * dim_;
          const auto keys = [=](Index d) {
            prefetch(low + to_values + d * stride);
            prefetch(high + to_values + d * stride);
            return Strip{widen(load<Halves>(low + d * stride)),
                         widen(load<Halves>(high + d * stride))};
          };
          tile<kQueryStride>(s_.q[first], rows, dim_, keys, keep);
        } else {
          tile<kQueryStride>(s_.q[first], rows, dim_, Widened{s_.panel[0] + c}, keep);
        }
      }
    });
  }

  void widen_keys(int position) {
    for (int c = 0, run; c < kPanel && position + c < end_; c += run) {
      const int slot = (position + c) % block_;
      const Half* keys = block_at(position + c) + slot;
      run = lesser(kPanel - c, block_ - slot);
      for (int d = 0; d < dim_; ++d) {
        prefetch(keys + (dim_ + d) * block_);
        widen_run(keys + d * block_, s_.panel[d] + c, run);
      }
    }
  }

  // Turns a query's scores into weights relative to its greatest score so far.
  void soften(int query, int segment, int length) {
    float* scores = s_.scores[query];
    const int begin = s_.begin[query] - segment, end = s_.end[query] - segment;
    if (end <= 0 && s_.end[lesser(query + kTileRows, queries_) - 1] <= segment) return;
    if (begin > 0 || end < kSegment) {
      for (int p = 0; p < length + 15 && p < kSegment; p += kLanes) {
        const Ints at = lane_numbers() + p;
        store(scores + p, (at >= begin) & (at < end) ? load(scores + p) : splat(-kInfinity));
      }
    }
    const Vec before = splat(s_.max[query]);
    Vec top = before;
    for (int p = 0; p < length; p += kLanes) top = max(load(scores + p), top);
    top = max_of_lanes(top);
    const Vec decay = exp2(before - top);
    Sum16 sum = load<Sum16>(s_.sum[query]);
    UNROLL for (Vec& part : sum.part) part *= decay;
    for (int p = 0; p < length; p += 16) {
      UNROLL for (int i = 0; i < Sum16::kParts; ++i) {
        const Vec weight = exp2(load(scores + p + i * kLanes) - top);
        store(scores + p + i * kLanes, weight);
        sum.part[i] += weight;
      }
    }
    store(s_.sum[query], sum);
    s_.max[query] = top[0];
    s_.decay[query] = decay[0];
  }

  // Notes where each position's values are, and an equal share of the next segment's keys.
  void find_values(int segment, int length) {
    for (int p = 0, run; p < length; p += run) {
      const int position = segment + p, slot = position % block_, next = position + kSegment;
      const Half* values = block_at(position) + (block_ + slot) * dim_;
      const Half* keys = next < end_ ? block_at(next) + next % block_ * dim_ : values;
      run = lesser(length - p, block_ - slot);
      for (int i = 0; i < run; ++i) {
        values_[p + i] = values + i * dim_;
        ahead_[p + i] = keys + i * dim_;
      }
    }
  }

  // out[query][d...] = decay * out + weights . v, for a panel of the values' dimensions.
  // Only positions before the sequence's end are read: what lies past it may be NaN.
  void mix(int segment, int length, int d) {
    if (!direct_) {
      for (int p = 0; p < length; ++p) {
        prefetch(ahead_[p] + d);
        widen_run(values_[p] + d, s_.panel[p], lesser(kPanel, dim_ - d));
      }
    }
    for_each_tile(queries_, [&](int first, int rows) {
      const int depth = lesser(length, s_.end[first + rows - 1] - segment);
      for (int c = 0; depth > 0 && c < kHalfPanel; c += kLanes) {
        float* out = s_.out[first] + d + c;
        const float* decay = s_.decay + first;
        const auto update = [=](int r, Strip sum) {
          float* low = out + r * kQueryStride;
          store(low, fma(load(low), splat(decay[r]), sum.low));
          store(low + kHalfPanel, fma(load(low + kHalfPanel), splat(decay[r]), sum.high));
        };
        if (direct_) {
          const auto values = [values = values_, ahead = ahead_, at = Index{d + c}](Index p) {
            prefetch(ahead[p] + at);
            return Strip{widen(load<Halves>(values[p] + at)),
                         widen(load<Halves>(values[p] + at + kHalfPanel))};
          };
          tile<kScoreStride>(s_.scores[first], rows, depth, values, update);
        } else {
          tile<kScoreStride>(s_.scores[first], rows, depth, Widened{s_.panel[0] + c}, update);
        }
      }
    });
  }

  void finish() {
    for (int query = 0; query < queries_; ++query) {
      const float scale = 1.f / load<Sum16>(s_.sum[query]).total();
      float* out = task_.out + offset(query);
      for (int d = 0; d < dim_; d += kLanes) store(out + d, load(s_.out[query] + d) * scale, dim_ - d);
    }
  }

  struct Widened {
    const float* panel;
    INLINE Strip operator()(Index k) const {
      return {load(panel + k * kPanel), load(panel + k * kPanel + kHalfPanel)};
    }
  };

  const AttentionTask& task_;
  const HeadCache cache_;
  AttentionScratch& s_;
  const int queries_, dim_, block_, end_;
  // One tile of queries reads fp16 straight from the cache. Several share a widened copy, which
  // also serves the shapes that do not fill whole vectors. The sums are the same either way.
  const bool direct_;
  const Half* values_[kSegment];
  const Half* ahead_[kSegment];
};

void attend(const AttentionTask& task, AttentionScratch& scratch) { Attention(task, scratch).run(); }

}  // namespace
}  // namespace kvrelay
