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

// The parts of the cache that are needed next. Blocks are scattered, so the hardware cannot guess
// them. The tiles prefetch as many bytes as they read, and so the fetcher stays a segment ahead.
class Fetcher {
 public:
  static constexpr int kRun = 256 / sizeof(Half);  // four cache lines

  // A tile's prefetcher, for so many runs at each call.
  template <int Runs> struct Share {
    const Half* const* runs;
    Index calls;
    INLINE void operator()(Index call) const {
      if (call >= calls) return;
      UNROLL for (int i = 0; i < 4 * Runs; ++i) prefetch(runs[call * Runs + i / 4] + i % 4 * kRun / 4);
    }
  };

  template <int Runs> INLINE Share<Runs> take(int calls) {
    const Share<Runs> share{runs_ + next_, lesser(calls, (end_ - next_) / Runs)};
    next_ += Runs * share.calls;
    return share;
  }

  // The segment that was added last is about to begin, so its first half cannot wait.
  void catch_up() {
    const auto late = take<1>(greater(0, half_ - next_));
    for (Index call = 0; call < late.calls; ++call) late(call);
  }

  // Call `catch_up` between any two. Four blocks take turns, to keep several pages in flight.
  void add(const AttentionTask& task, int segment) {
    const HeadCache& cache = task.cache;
    const int last = lesser(segment + kSegment, context_end(task)) - 1, left = end_ - next_;
    const int piece = kPiece * cache.head_dim, to_values = cache.block_size * cache.head_dim;
    __builtin_memmove(runs_, runs_ + next_, left * sizeof *runs_);
    int end = left;
    for (int first = segment; first <= last; first += 4 * kPiece) {
      const int pieces = lesser(4, (last - first) / kPiece + 1);
      const Half* keys[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const int position = first + (i < pieces ? i * kPiece : 0);
        keys[i] = block_at(cache, position) + position % cache.block_size * cache.head_dim;
      }
      UNROLL for (int side = 0; side < 2; ++side) {
        for (int at = 0; at < piece; at += kRun, end += pieces) {
          UNROLL for (int i = 0; i < 4; ++i) runs_[end + i] = keys[i] + side * to_values + at;
        }
      }
    }
    next_ = 0, half_ = (left + end) / 2, end_ = end;
  }

 private:
  static constexpr int kPiece = 16;  // positions
  const Half* runs_[3 * kSegment * kMaxHeadDim / kRun + 4];  // a segment and a half, and some slack
  int next_ = 0, half_ = 0, end_ = 0;
};

// With a few queries, a strip has too few sums to keep the multipliers busy.
constexpr int kWideVecs = 4;

template <int Vecs> class Attention {
 public:
  Attention(const AttentionTask& task, Scratch& scratch, Fetcher& fetcher)
      : task_(task),
        cache_(task.cache),
        s_(scratch),
        fetcher_(fetcher),
        queries_(task.tokens * task.heads),
        dim_(cache_.head_dim),
        block_(cache_.block_size),
        end_(context_end(task)),
        direct_(Vecs != kStripVecs || suits(task, 2)) {}

  // Whether the queries fit in so many tiles, and the cache's shape fills their vectors.
  static bool suits(const AttentionTask& task, int tiles) {
    return task.tokens * task.heads <= tiles * kTileRows && task.cache.block_size % kLanes == 0 &&
           task.cache.head_dim % kWidth == 0;
  }

  // `next` is the task that this thread will do afterwards, or null.
  void run(const AttentionTask* next) {
    start();
    for (int segment = first_segment(task_); segment < end_; segment += kSegment) {
      fetcher_.catch_up();
      if (segment + kSegment < end_) {
        fetcher_.add(task_, segment + kSegment);
      } else if (next) {
        fetcher_.add(*next, first_segment(*next));
      }
      const int length = lesser(kSegment, end_ - segment);
      for (int p = 0; p < length; p += kWidth) score(segment, p);
      for_each_tile<kTileRows>(queries_, [&](int first, int rows) {
        const int seen = seen_by(first + rows - 1, segment);
        if (seen > 0) soften(first, first + rows, segment, seen);
      });
      find_values(segment, length);
      for (int d = 0; d < dim_; d += kWidth) mix(segment, length, d);
    }
    finish();
  }

 private:
  static constexpr int kTileRows = kSums / Vecs, kWidth = Vecs * kLanes;
  static constexpr int kQueryStride = sizeof(Scratch::q[0]) / sizeof(float);
  static constexpr int kScoreStride = sizeof(Scratch::scores[0]) / sizeof(float);

  Index offset(int query) const {
    return query / task_.heads * task_.stride + query % task_.heads * dim_;
  }

  // How many of the segment's positions are not in this query's future.
  int seen_by(int query, int segment) const { return lesser(kSegment, s_.end[query] - segment); }

  void start() {
    for (int query = 0; query < queries_; ++query) {
      const float* q = task_.q + offset(query);
      for (int d = 0; d < dim_; d += kLanes) {
        store(s_.q[query] + d, load(q + d, dim_ - d) * task_.scale);
        store(s_.out[query] + d, Vec{});
      }
      store(s_.sum[query], Sum16{});
      s_.max[query] = -__FLT_MAX__;
      if (task_.sinks) {  // as if a position with this score and no value had come first
        s_.max[query] = greater(task_.sinks[query % task_.heads] * kLog2E, -__FLT_MAX__);
        s_.sum[query][0] = 1;
      }
      s_.end[query] = task_.positions[query / task_.heads] + 1;
    }
  }

  // scores[query][p...] = q . k, for a strip of keys. Keys past the end give garbage, never used.
  void score(int segment, int p) {
    const int position = segment + p;
    struct {
      const Half* keys[Vecs];
      Index stride;
      INLINE Vec operator()(Index d, int i) const { return widen(load<Halves>(keys[i] + d * stride)); }
    } cached{{}, block_};
    if (direct_) {
      for (int i = 0; i < Vecs; ++i) {
        const int at = position + i * kLanes < end_ ? position + i * kLanes : position;
        cached.keys[i] = block_at(cache_, at) + at % block_;
      }
    } else {
      widen_keys(position);
    }
    for_each_tile<kTileRows>(queries_, [&](int first, int rows) {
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
    for_each_tile<kTileRows>(queries_, [&](int first, int rows) {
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
      constexpr int kRuns = (4 * kWidth + Fetcher::kRun - 1) / Fetcher::kRun;  // what four steps read
      tile<Stride, Vecs>(x, rows, depth, cached, fetcher_.take<kRuns>(depth / 4), finish);
    } else if constexpr (Vecs == kStripVecs) {
      fetcher_.take<1>(1)(0);
      tile<Stride, Vecs>(x, rows, depth, WidenedStrip{s_.strip}, [](Index) {}, finish);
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
  Fetcher& fetcher_;
  const int queries_, dim_, block_, end_;
  // A few queries read fp16 straight from the cache. Many share a widened copy, which also serves
  // the shapes that do not fill whole vectors. The sums are the same either way.
  const bool direct_;
  const Half* values_[kSegment];
};

void attend(const AttentionTask* tasks, Index count, Scratch& scratch) {
  Fetcher fetcher;
  fetcher.add(tasks[0], first_segment(tasks[0]));
  for (Index i = 0; i < count; ++i) {
    const AttentionTask* next = i + 1 < count ? tasks + i + 1 : nullptr;
    if (Attention<kWideVecs>::suits(tasks[i], 1)) {
      Attention<kWideVecs>(tasks[i], scratch, fetcher).run(next);
    } else {
      Attention<kStripVecs>(tasks[i], scratch, fetcher).run(next);
    }
  }
}

}  // namespace
}  // namespace kvrelay
