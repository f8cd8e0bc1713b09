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

INLINE int context_end(const AttentionTask& task) { return task.positions[task.tokens - 1] + 1; }

INLINE int first_segment(const AttentionTask& task) {
  return greater(0, task.positions[0] + 1 - task.window) / kSegment * kSegment;
}

INLINE const Half* block_at(const HeadCache& cache, int position) {
  return cache.base + cache.table[position / cache.block_size] * cache.block_stride;
}

// Prefetches one segment while the one before it is computed. Blocks are scattered, so the hardware
// cannot guess them. It visits a segment's blocks in turn, to keep several pages in flight.
class SegmentFetcher {
 public:
  void aim(const AttentionTask& task, int segment) {
    const HeadCache& cache = task.cache;
    const int length = lesser(kSegment, context_end(task) - segment);
    for (int i = 0; i < kPieces; ++i) {
      const int position = segment + (i * kPiece < length ? i * kPiece : 0);
      pieces_[i] = block_at(cache, position) + position % cache.block_size * cache.head_dim;
    }
    lines_ = (kPiece * cache.head_dim + kLine - 1) / kLine;
    to_values_ = cache.block_size * cache.head_dim - lines_ * kLine;
    turn_ = 0;
  }

  // Prefetches four cache lines.
  INLINE void advance() {
    if (turn_ >= 2 * lines_ * kTurns) return;
    const unsigned line = turn_ / kTurns, first = turn_ % kTurns * 4;
    const Index at = Index{line} * kLine + (line < lines_ ? 0 : to_values_);
    UNROLL for (int i = 0; i < 4; ++i) prefetch(pieces_[first + i] + at);
    ++turn_;
  }

  void complete() {
    while (turn_ < 2 * lines_ * kTurns) advance();
  }

 private:
  static constexpr int kPiece = 16, kPieces = kSegment / kPiece, kTurns = kPieces / 4;
  static constexpr int kLine = 64 / sizeof(Half);
  const Half* pieces_[kPieces];
  Index to_values_ = 0;
  unsigned lines_ = 0, turn_ = 0;
};

class Attention {
 public:
  Attention(const AttentionTask& task, Scratch& scratch, SegmentFetcher& fetcher)
      : task_(task),
        cache_(task.cache),
        s_(scratch),
        fetcher_(fetcher),
        queries_(task.tokens * task.heads),
        dim_(cache_.head_dim),
        block_(cache_.block_size),
        end_(context_end(task)),
        direct_(queries_ <= 2 * kTileRows && block_ % kLanes == 0 && dim_ % kStrip == 0) {}

  // `next` is the task that this thread will do afterwards, or null.
  void run(const AttentionTask* next) {
    start();
    for (int segment = first_segment(task_); segment < end_; segment += kSegment) {
      fetcher_.complete();
      if (segment + kSegment < end_) {
        fetcher_.aim(task_, segment + kSegment);
      } else if (next) {
        fetcher_.aim(*next, first_segment(*next));
      }
      const int length = lesser(kSegment, end_ - segment);
      for (int p = 0; p < length; p += kStrip) score(segment, p);
      for_each_tile<kStripVecs>(queries_, [&](int first, int rows) {
        const int seen = seen_by(first + rows - 1, segment);
        if (seen > 0) soften(first, first + rows, segment, seen);
      });
      find_values(segment, length);
      for (int d = 0; d < dim_; d += kStrip) mix(segment, length, d);
    }
    finish();
  }

 private:
  static constexpr int kTileRows = kSums / kStripVecs;
  static constexpr int kQueryStride = sizeof(Scratch::q[0]) / sizeof(float);
  static constexpr int kScoreStride = sizeof(Scratch::scores[0]) / sizeof(float);

  Index offset(int query) const {
    return query / task_.heads * task_.stride + query % task_.heads * dim_;
  }

  // How many of the segment's positions are not in this query's future.
  int seen_by(int query, int segment) const { return lesser(kSegment, s_.end[query] - segment); }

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
    }
  }

  // scores[query][p...] = q . k, for a strip of keys. Keys past the end give garbage, never used.
  void score(int segment, int p) {
    const int position = segment + p;
    struct {
      const Half* keys[kStripVecs];
      Index stride;
      INLINE Vec operator()(Index d, int i) const { return widen(load<Halves>(keys[i] + d * stride)); }
    } cached{{}, block_};
    if (direct_) {
      for (int i = 0; i < kStripVecs; ++i) {
        const int at = position + i * kLanes < end_ ? position + i * kLanes : position;
        cached.keys[i] = block_at(cache_, at) + at % block_;
      }
    } else {
      widen_keys(position);
    }
    for_each_tile<kStripVecs>(queries_, [&](int first, int rows) {
      if (seen_by(first + rows - 1, segment) <= p) return;
      const auto keep = [scores = s_.scores[first] + p](int r, int i, Vec sum) {
        store(scores + r * kScoreStride + i * kLanes, sum);
      };
      multiply<kQueryStride>(s_.q[first], rows, dim_, cached, keep);
    });
  }

  void widen_keys(int position) {
    const int dim = dim_, block = block_;
    for (int c = 0, run; c < kStrip && position + c < end_; c += run) {
      const int slot = (position + c) % block;
      const Half* keys = block_at(cache_, position + c) + slot;
      float* strip = s_.strip + c;
      run = lesser(lesser(kLanes, kStrip - c), block - slot);
      for (int d = 0; d < dim; ++d) {
        store(strip + d * kStrip, widen(load<Halves>(keys + d * block, run)), run);
      }
    }
  }

  // Turns a tile's first `length` scores into weights, relative to each query's greatest so far.
  void soften(int first, int last, int segment, int length) {
    const int padded = (length + 15) / 16 * 16;
    for (int query = first; query < last; ++query) {
      float* scores = s_.scores[query];
      const int end = s_.end[query] - segment;
      const int begin = greater(0, s_.end[query] - task_.window) - segment;
      if (begin > 0 || end < padded) {
        for (int p = 0; p < padded; p += kLanes) {
          const Ints at = lane_numbers() + p;
          store(scores + p, (at >= begin) & (at < end) ? load(scores + p) : splat(-kInfinity));
        }
      }
      const Vec before = splat(s_.max[query]);
      Vec top = before;
      for (int p = 0; p < padded; p += kLanes) top = max(load(scores + p), top);
      top = max_of_lanes(top);
      s_.max[query] = top[0];
      s_.decay[query] = exp2(before - top)[0];
    }
    // In a loop of its own, so that no exponential waits for the long chain above.
    for (int query = first; query < last; ++query) {
      float* scores = s_.scores[query];
      const Vec top = splat(s_.max[query]);
      Sum16 sum = load<Sum16>(s_.sum[query]);
      UNROLL for (Vec& part : sum.part) part *= s_.decay[query];
      for (int p = 0; p < padded; p += 16) {
        UNROLL for (int i = 0; i < Sum16::kParts; ++i) {
          const Vec weight = exp2(load(scores + p + i * kLanes) - top);
          store(scores + p + i * kLanes, weight);
          sum.part[i] += weight;
        }
      }
      store(s_.sum[query], sum);
    }
  }

  void find_values(int segment, int length) {
    for (int p = 0, run; p < length; p += run) {
      const int slot = (segment + p) % block_;
      const Half* values = block_at(cache_, segment + p) + (block_ + slot) * dim_;
      run = lesser(length - p, block_ - slot);
      for (int i = 0; i < run; ++i) values_[p + i] = values + i * dim_;
    }
  }

  // out[query][d...] = decay * out + weights . v, for a strip of the values' dimensions.
  // Only positions before the sequence's end are read: what lies past it may be NaN.
  void mix(int segment, int length, int d) {
    if (!direct_) {
      for (int p = 0; p < length; ++p) {
        widen_run(values_[p] + d, s_.strip + p * kStrip, lesser(kStrip, dim_ - d));
      }
    }
    const auto cached = [values = +values_, d = Index{d}](Index p, int i) {
      return widen(load<Halves>(values[p] + d + i * kLanes));
    };
    for_each_tile<kStripVecs>(queries_, [&](int first, int rows) {
      const int seen = seen_by(first + rows - 1, segment);
      const auto update = [out = s_.out[first] + d, decay = s_.decay + first](int r, int i, Vec sum) {
        float* at = out + r * kQueryStride + i * kLanes;
        store(at, fma(load(at), splat(decay[r]), sum));
      };
      if (seen > 0) multiply<kScoreStride>(s_.scores[first], rows, seen, cached, update);
    });
  }

  template <int Stride, class Cached, class Finish>
  INLINE void multiply(const float* x, int rows, int depth, Cached cached, Finish finish) {
    if (direct_) {
      const auto prefetcher = [&fetcher = fetcher_](Index) {
        fetcher.advance();
        if (kStrip > 32) fetcher.advance();  // as many bytes as four steps read
      };
      tile<Stride, kStripVecs>(x, rows, depth, cached, prefetcher, finish);
    } else {
      fetcher_.advance();
      tile<Stride, kStripVecs>(x, rows, depth, WidenedStrip{s_.strip}, [](Index) {}, finish);
    }
  }

  void finish() {
    for (int query = 0; query < queries_; ++query) {
      const float scale = 1.f / load<Sum16>(s_.sum[query]).total();
      float* out = task_.out + offset(query);
      for (int d = 0; d < dim_; d += kLanes) store(out + d, load(s_.out[query] + d) * scale, dim_ - d);
    }
  }

  const AttentionTask& task_;
  const HeadCache cache_;
  Scratch& s_;
  SegmentFetcher& fetcher_;
  const int queries_, dim_, block_, end_;
  // A few queries read fp16 straight from the cache. Many share a widened copy, which also serves
  // the shapes that do not fill whole vectors. The sums are the same either way.
  const bool direct_;
  const Half* values_[kSegment];
};

void attend(const AttentionTask* tasks, Index count, Scratch& scratch) {
  SegmentFetcher fetcher;
  fetcher.aim(tasks[0], first_segment(tasks[0]));
  for (Index i = 0; i < count; ++i) {
    Attention(tasks[i], scratch, fetcher).run(i + 1 < count ? tasks + i + 1 : nullptr);
  }
}

}  // namespace
}  // namespace kvrelay
