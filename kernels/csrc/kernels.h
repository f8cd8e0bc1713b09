// The boundary between code built once and code built for each instruction set (isa/).
//
// Only plain data crosses it. An inline function used on both sides would be merged by the linker,
// which might keep the AVX-512 copy for a machine that cannot run it.
#pragma once

#include <cstdint>

namespace kvrelay {

using Index = int64_t;
using Half = uint16_t;  // the bits of an IEEE fp16

// int16 and int8 are fixed-point: a slice of a row is integers times one step. The last three are a
// quantized checkpoint's own codes: see kernels/quantized.py.
enum class WeightType { bfloat16, float16, float32, int16, int8, fp8, fp4, int4 };

constexpr int kPanel = 32;  // output columns that are packed, and computed, together
constexpr int kMaxStrip = 2 * kPanel;  // the most columns that any tile covers

// A product is cut into slices along its inputs, so that one slice of a batch stays in L2.
constexpr int kSliceDepth = 576;
constexpr int kSliceRows = 264;
// An odd number of cache lines, so that consecutive rows fall into different cache sets.
constexpr int kSliceStride = kSliceDepth + 16;

// Fixed-point products take their inputs in pairs, as the instructions do.
struct Pair {
  int16_t first, second;
};
constexpr int kPairStride = kSliceDepth / 2 + 16;

// A fixed-point slice begins with a step for each column, as floats, and for int8 with as many 32-bit
// crossings (see isa/crossed.h). Two or three planes follow, because hardware reads several streams
// faster than one. A plane is [band][octet][column][2] of 16-bit words, where a band is kBand columns
// and an octet is eight inputs. Word i of a column holds:
//
//   plane 0   inputs i and i + 2, a byte each
//   plane 1   inputs i + 4 and i + 6
//   plane 2   for int16 alone, a nibble each for inputs i, i + 4, i + 2 and i + 6
//
// An int16 weight comes from a bf16, which has only eight significant bits. Its byte holds those,
// and its nibble a sign (8) and a shift (0 to 6). So it takes 12 bits, and is at most kInt16Peak.
constexpr int kBand = kPanel / 2;
constexpr int kOctetWords = 2 * kBand;
constexpr float kInt16Peak = 255 << 6;

// A sum of products is at most the product of its two vectors' Euclidean norms. So these limits, in
// steps, keep every sum within 32 bits, even after rounding has added 12 to each norm.
constexpr float kInt16WeightNorm = 32768, kInt16InputNorm = 65400;
constexpr float kInt8InputNorm = 700000;  // int8 weights have a norm of at most 127 * 24
static_assert(kSliceDepth <= 24 * 24);
constexpr float kInt16InputPeak = 32767, kInt8InputPeak = 32767 - 127;  // leaves room to add a weight

constexpr int kMaxHeadDim = 256;
constexpr int kMaxQueries = 192;  // (token, head) pairs in one attention task
constexpr int kSegment = 128;     // positions between two updates of the running softmax

// One slice of a batch, as the weights' type needs it.
struct alignas(64) Inputs {
  union {
    float floats[kSliceRows][kSliceStride];
    Pair pairs[kSliceRows][kPairStride];
  };
  float steps[kSliceRows];  // of the pairs
  uint32_t crossings[kSliceRows];
};

// Where a product's rows go. They hold the matrix's columns from `first_column` on.
struct Outputs {
  float* data;
  Index stride, first_column;
};

// The scales of quantized weights. A record is one group's for one panel: kPanel scales, and for int4
// as many zero points, a byte each.
struct Groups {
  const char* records;  // [panel][group]
  Index record_bytes, count;
  WeightType scale_type;
  Index size;               // in inputs, unless there is a table
  const int32_t* of_input;  // the table, or null
  Index first_input;        // of the slice
};

struct LinearSlice {
  const Inputs* x;
  int rows, depth;
  const void* weights;  // [panel][depth][kPanel], if they are floats
  WeightType type;
  const float* bias;  // [columns] or null; read by the first slice
  bool first;         // the later slices add to `out`
  Outputs out;
  Index columns;
  Groups groups;
};

// One of the experts that a row has chosen.
struct Choice {
  int32_t expert;
  float weight;
  int32_t pair;  // see experts.cpp
};

// One KV head of one layer of one sequence. Block b's keys are at base + table[b] * block_stride,
// as [head_dim][block_size], and its values follow them as [block_size][head_dim].
struct HeadCache {
  Half* base;
  const int32_t* table;
  Index block_stride;
  int block_size, head_dim;
};

// Some tokens of one sequence, and some of the query heads that share a KV head.
struct AttentionTask {
  HeadCache cache;
  const float* q;  // [tokens][stride], from the task's first head on
  float* out;      // likewise
  Index stride;
  const int32_t* positions;  // [tokens], ascending
  int tokens, heads;
  int window;
  float scale;  // of the scores, times log2(e)
  const float* sinks;  // [heads] or null
};

// One key head of a Gated DeltaNet layer, with its value heads. Its state is as `StateLayout` says.
struct DeltaHead {
  int key_dim, value_dim, values, taps;
  Index channels, own_channels;  // of the convolution: the layer's, and this head's
  Index q, k, v, z;              // where its parts start in a row of the layer's projection
  const float* conv;             // [taps][channels]
  const float* norm;             // [value_dim]
  float eps;
};

// Each thread has one.
struct alignas(64) Scratch {
  float strip[kSliceDepth * kMaxStrip];  // widened weights, keys or values
  // The rest is attention's, by query.
  float q[kMaxQueries][kMaxHeadDim + 16];
  float out[kMaxQueries][kMaxHeadDim + 16];
  float scores[kMaxQueries][kSegment + 16];
  float sum[kMaxQueries][16];
  float max[kMaxQueries], decay[kMaxQueries];
  int end[kMaxQueries];  // one past the query's position
};
static_assert(kMaxHeadDim <= kSliceDepth && kSegment <= kSliceDepth);

struct Kernels {
  const char* name;
  void (*linear)(const LinearSlice& slice, Index first_panel, Index end_panel, Scratch& scratch);
  void (*attend)(const AttentionTask* tasks, Index count, Scratch& scratch);
  // The rest work on one row, or on one head of one row.
  void (*quantize)(const float* x, Index n, WeightType type, Inputs& inputs, Index row);
  void (*add)(float* x, const float* delta, Index n);
  void (*scale)(float* x, float factor, Index n);
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, Index n);
  void (*silu_mul)(const float* gate, const float* up, float* out, Index n);
  void (*gelu_mul)(const float* gate, const float* up, float* out, Index n);
  void (*route)(float* scores, int experts, int chosen, bool normalized, Choice* choices);
  void (*clamped_swiglu)(const float* gate, const float* up, float limit, float* out, Index n);
  void (*add_scaled)(float* x, const float* delta, float factor, Index n);
  void (*add_gated)(float* x, const float* delta, float score, Index n);
  void (*delta_step)(const DeltaHead& head, const float* qkvz, const float* decays, const float* rates,
                     float* state, float* convolved, float* out);
  void (*sigmoid_mul)(float* x, const float* gates, Index n);
  void (*rotate)(const float* x, const float* cos_sin, float* out, int dims);
  void (*store_kv)(const float* k, const float* v, const HeadCache& cache, int position);
  void (*widen)(const Half* halves, float* out, Index n);
  // For measuring the machine's limits. They return the FLOPs done and the bytes read.
  double (*burn)(Index rounds, bool fixed_point);
  double (*drain)(const uint8_t* memory, Index size, bool prefetching);
};

extern const Kernels baseline, avx2, avx512, avx512vnni;

}  // namespace kvrelay
