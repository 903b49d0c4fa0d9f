// Activations as e4m3, with a scale for every 128 channels. A warp takes an item: a span of one row's channels.
#pragma once

#include "common/codes.cuh"

namespace attn::v4 {

struct Quantizer {
  // A segment's four scales make one word. A norm needs the whole row in one span.
  static constexpr int kSegment = 32 * kPiece, kSegments = 4, kSpan = kSegments * kSegment;

  Array<const Bf16> x;
  Array<uint8_t> values;
  Array<uint32_t> scales;
  Array<Bf16> unquantized;
  const float* gain;
  float eps;
  Rotation rotation;  // undone in each segment
  int channels, items;
  cutlass::FastDivmod spans, groups;

  static Quantizer of(const Array<const Bf16>& x, const Tensor& values, const Tensor& scales) {
    const int channels = values.size(values.ndim() - 1), spans = divide_up(channels, kSpan);
    const int groups = values.ndim() == 3 ? values.size(1) : 1;
    return {.x = x,
            .values = Array<uint8_t>::of(values),
            .scales = Array<uint32_t>::of(scales),
            .channels = channels,
            .items = int(values.size(0) * groups * spans),
            .spans = spans,
            .groups = groups};
  }

  // A lane's pieces of an item.
  struct Loaded {
    int row, group, first;
    uint4 words[kSegments][2];

    __device__ int channel(int segment) const { return first + segment * kSegment + lane_id() * kPiece; }
    __device__ Piece piece(int segment) const { return Piece::of(words[segment][0], words[segment][1]); }
  };

  __device__ bool is_plain() const { return !gain && !rotation.cos_sin && !unquantized.data; }

  __device__ Loaded load(int item) const {
    Loaded loaded{};
    int flat, span;
    spans(flat, span, item);
    groups(loaded.row, loaded.group, flat);
    loaded.first = span * kSpan;
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const uint4* source = reinterpret_cast<const uint4*>(x.at(loaded.row, loaded.group) + loaded.channel(i));
      if (loaded.channel(i) < channels) loaded.words[i][0] = source[0], loaded.words[i][1] = source[1];
    }
    return loaded;
  }

  // The plain form has no branches, so that the segments' instructions can interleave.
  template <bool kIsPlain>
  __device__ void store(const Loaded& loaded) const {
    const int row = loaded.row, group = loaded.group;
    const float* cos_sin = kIsPlain ? nullptr : rotation.of(row);
    float factor = 0;
    if (!kIsPlain && gain) {
#pragma unroll
      for (int i = 0; i < kSegments; ++i) factor += loaded.piece(i).squares();
      factor = rsqrtf(row_sum<32>(factor) / channels + eps);
    }
    Fp8Piece results[kSegments] = {};
#pragma unroll
    for (int i = 0; i < kSegments && (kIsPlain || loaded.first + i * kSegment < channels); ++i) {
      const bool exists = loaded.channel(i) < channels;
      Piece piece = loaded.piece(i);
      if (!kIsPlain && gain && exists) piece.scale(factor, gain + loaded.channel(i)), piece.round();
      piece.rotate<32, -1>(cos_sin);
      if (!kIsPlain && unquantized.data && exists) piece.store(unquantized.at(row, group) + loaded.channel(i));
      results[i] = Fp8Piece::of<128>(piece, mla::kOutputFloor);
    }
    uint32_t mine = 0;  // the first lanes each store one segment's word
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const bool exists = loaded.channel(i) < channels;
      if (exists) *reinterpret_cast<uint4*>(values.at(row, group) + loaded.channel(i)) = results[i].codes;
      const uint32_t word = __reduce_or_sync(kWholeWarp, exists ? results[i].exponent << lane_id() / 8 * 8 : 0);
      if (lane_id() == i) mine = word;
    }
    const int segment = loaded.first / kSegment + lane_id();
    if (lane_id() < kSegments && segment * kSegment < channels) scales.at(row, group)[segment * scales.stride] = mine;
  }
};

}  // namespace attn::v4
