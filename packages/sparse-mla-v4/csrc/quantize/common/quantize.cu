// The operands of FP8 GEMMs: activations, the indexer's queries, and widened MXFP4 weights.
#include "quantize.cuh"

namespace attn::v4 {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32, kIndexLanes = kIndexDim / kPiece;

__global__ void __launch_bounds__(kThreads) v4_quantize(const __grid_constant__ Quantizer quantizer) {
  take_turn();
  const int item = blockIdx.x * kWarps + threadIdx.x / 32;
  if (item >= quantizer.items) return;
  const auto loaded = quantizer.load(item);
  quantizer.is_plain() ? quantizer.store<true>(loaded) : quantizer.store<false>(loaded);
}

void quantize(Tensor x, OptionalTensor gain, OptionalTensor positions, OptionalTensor cos_sin, Tensor values,
              Tensor scales, OptionalTensor unquantized, double eps) {
  auto quantizer = Quantizer::of(Array<const Bf16>::of(x), values, scales);
  quantizer.unquantized = Array<Bf16>::of(unquantized);
  quantizer.gain = data<float>(gain), quantizer.eps = eps, quantizer.rotation = rotation_of(positions, cos_sin);
  launch<v4_quantize, kThreads, 0, kChained>(Target(x), divide_up(quantizer.items, kWarps), quantizer);
}

// The results are contiguous.
struct QueryParams {
  Array<const Bf16> q, weights;
  Transform transform;
  uint8_t *codes, *scales;  // scales: for MXFP4
  float* scaled_weights;
  float scale;
  int heads;
};

// On 8.9, ptxas spills for the sake of occupancy unless it is told that one CTA will do. 0 tells it nothing.
constexpr int kLeastCtas = __CUDA_ARCH_LIST__ == 890 ? 1 : 0;

// A CTA takes a token.
__global__ void __launch_bounds__(kThreads, kLeastCtas) v4_index_queries(const __grid_constant__ QueryParams p) {
  constexpr int kRowsPerCta = kThreads / kIndexLanes, kAtOnce = 4;
  take_turn();
  const int64_t token = blockIdx.x;
  const int lane = lane_id() % kIndexLanes;
  const float* cos_sin = p.transform.rotation.of(token);
  for (int first = 0; first < p.heads; first += kRowsPerCta * kAtOnce) {
    const auto head_of = [&](int i) { return first + i * kRowsPerCta + int(threadIdx.x) / kIndexLanes; };

    // Load four heads before using any, so that the loads overlap.
    uint4 words[kAtOnce][2];
    Bf16 weights[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int head = min(head_of(i), p.heads - 1);
      const uint4* source = reinterpret_cast<const uint4*>(p.q.at(token, head)) + 2 * lane;
      words[i][0] = source[0], words[i][1] = source[1], weights[i] = p.weights.at(token)[head * p.weights.stride];
    }

    // Rotate and quantise each head, and fold its scale into its weight.
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t row = token * p.heads + head_of(i);
      const bool exists = head_of(i) < p.heads, is_mxfp4 = p.scales;
      Piece piece = Piece::of(words[i][0], words[i][1]);
      p.transform.apply<kIndexLanes>(piece, cos_sin);
      uint8_t* codes = exists ? p.codes + row * (kIndexDim >> is_mxfp4) : nullptr;
      const float scale = store_index_row(piece, is_mxfp4, codes, is_mxfp4 ? p.scales + 4 * row : nullptr);
      if (exists && lane == 0) p.scaled_weights[row] = float(weights[i]) * p.scale * scale;
    }
  }
}

void index_queries(Tensor q, Tensor weights, OptionalTensor positions, OptionalTensor cos_sin, Tensor codes,
                   OptionalTensor scales, Tensor scaled_weights, double scale, bool is_hadamard) {
  const QueryParams params{Array<const Bf16>::of(q),
                           Array<const Bf16>::of(weights),
                           {.rotation = rotation_of(positions, cos_sin), .is_hadamard = is_hadamard},
                           data<uint8_t>(codes),
                           data<uint8_t>(scales),
                           data<float>(scaled_weights),
                           float(scale),
                           int(q.size(1))};
  launch<v4_index_queries, kThreads, 0, kChained>(Target(q), q.size(0), params);
}

struct WidenParams {
  Array<const uint8_t> codes;
  Array<const uint32_t> scales;
  Array<uint8_t> wide_codes, exponents;
  int count;
  cutlass::FastDivmod blocks;
};

// A thread takes a block of 32 channels.
__global__ void __launch_bounds__(kThreads) v4_widen(const __grid_constant__ WidenParams p) {
  take_turn();
  const int number = blockIdx.x * kThreads + threadIdx.x;
  if (number >= p.count) return;
  int row, block;
  p.blocks(row, block, number);

  // Four blocks share one exponent. Each block folds its distance from that exponent into its e4m3 codes.
  const uint4 codes = reinterpret_cast<const uint4*>(p.codes.at(row))[block];
  const uint32_t word = p.scales.at(row)[block / 4 * p.scales.stride], exponent = Widener::common_exponent(word);
  const Widener widen(int(word >> block % 4 * 8 & 255) - int(exponent));
  uint4* out = reinterpret_cast<uint4*>(p.wide_codes.at(row)) + 2 * block;
  out[0] = widen(codes.x, codes.y), out[1] = widen(codes.z, codes.w);
  if (block % 4 == 0) p.exponents.at(row, block / 16)[block / 4 % 4] = exponent;
}

// `wide_scales` is [rows, words], with any strides.
void widen(Tensor codes, Tensor scales, Tensor wide_codes, Tensor wide_scales) {
  const int blocks = codes.size(1) / 16;
  const WidenParams params{Array<const uint8_t>::of(codes),
                           Array<const uint32_t>::of(scales),
                           Array<uint8_t>::of(wide_codes),
                           {data<uint8_t>(wide_scales), 4 * wide_scales.stride(0), 4 * wide_scales.stride(1)},
                           int(codes.size(0) * blocks),
                           blocks};
  launch<v4_widen, kThreads, 0, kChained>(Target(codes), divide_up(params.count, kThreads), params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize, attn::v4::quantize);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(index_queries, attn::v4::index_queries);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(widen, attn::v4::widen);
