// What the floating-point and the fixed-point form of a linear layer share.
#pragma once

#include "tile.h"

namespace kvrelay {
namespace {

// Walks through the next panels at several places at once. One core reads memory about a third
// faster that way than in order, because the hardware runs ahead in each page by itself.
template <int Streams> struct Lookahead {
  const char* at;
  Index stream_bytes, pace;

  INLINE void operator()(Index quad) const {
    UNROLL for (int s = 0; s < Streams; ++s) prefetch(at + s * stream_bytes + quad * pace);
  }
};

// Where a tile's sums go. Its vectors are Spacing columns apart.
template <int Vecs, int Spacing> class Destination {
 public:
  INLINE Destination(const LinearSlice& slice, int first_row, int rows, Index column)
      : stride_(slice.out.stride),
        left_(slice.columns - column),
        out_(slice.out.data + first_row * stride_ + (column - slice.out.first_column)),
        base_(!slice.first ? out_ : slice.bias ? slice.bias + column : nullptr),
        base_stride_(slice.first ? 0 : stride_) {
    for (int r = 0; r < rows; ++r) {
      for (int at = 0; at < Vecs * Spacing; at += 16) prefetch(out_ + r * stride_ + at);
    }
  }

  INLINE void operator()(int r, int i, Vec sum) const {
    const int at = i * Spacing;
    if (base_) sum += load(base_ + r * base_stride_ + at, left_ - at);
    store(out_ + r * stride_ + at, sum, left_ - at);
  }

 private:
  Index stride_, left_;
  float* out_;
  const float* base_;  // what the sums are added to: the earlier slices' sums, the bias, or nothing
  Index base_stride_;
};

}  // namespace
}  // namespace kvrelay
