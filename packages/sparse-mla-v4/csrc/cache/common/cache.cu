// Rows into a cache, and out of it.
#include "cache.cuh"

namespace attn::v4 {
namespace {

constexpr int kThreads = 128;

__device__ int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <class T>
struct WriteParams {
  Cache cache;
  Integers slots;
  Array<const T> rows;
  Transform transform;
  int64_t count;
};

// For the formats that code all 512 channels. A warp takes a row.
__device__ void store_coded(Format format, const Piece& piece, Place place) {
  const int lane = lane_id();
  if (format == Format::kV41Fp4) {
    // A NaN passes through to the scale.
    const float least = __fdiv_rn(__uint_as_float(piece.largest<1>(6 * 0x1p-9f)), 6);
    const uint8_t scale = __nv_cvt_float_to_fp8(least, __NV_SATFINITE, __NV_E4M3);
    const float divisor = mla::from_e4m3(scale).x;
    reinterpret_cast<uint2*>(place.data)[lane] = to_e2m1(piece, [&](float size) { return __fdiv_rn(size, divisor); });
    place.scales[lane] = scale;
  } else if (format == Format::kV41) {
    const auto quantised = Fp8Piece::of<32>(piece, 448 * kCacheFloor);
    reinterpret_cast<uint4*>(place.data)[lane] = quantised.codes;
    if (lane % 2 == 0) place.scales[lane / 2] = quantised.exponent;
  } else {
    const auto quantised = Fp8Piece::of<128>(piece, kCacheFloor);
    reinterpret_cast<uint4*>(place.data)[lane] = quantised.codes;
    if (lane % 8 == 0) reinterpret_cast<float*>(place.scales)[lane / 8] = scale_of(quantised.exponent);
  }
}

// `kLanes` neighbouring lanes take a row.
template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads) v4_insert_rows(const __grid_constant__ WriteParams<T> p) {
  take_turn();

  // Lanes beyond the last row repeat it without a slot, because the whole warp takes part in the shuffles.
  const int64_t number = thread_number() / kLanes, row = min(number, p.count - 1);
  const Place place = p.cache.at(number == row ? p.slots.or_count(row) : -1);
  if (!__any_sync(kWholeWarp, place.data != nullptr)) return;

  // Load, apply the norm and the rotations, then quantise into the slot.
  Piece piece = Piece::load(p.rows.at(row) + lane_id() % kLanes * kPiece);
  p.transform.template apply<kLanes>(piece, p.transform.rotation.of(row));
  const Format format = p.cache.layout.format;
  if (kLanes == 32 && format != Format::kBf16 && format != Format::kV4) return store_coded(format, piece, place);
  p.cache.template store<kLanes>(piece, place);
}

template <class T>
void launch_write(const Tensor& cache, const OptionalTensor& slots, const Tensor& rows, const Transform& transform,
                  const mla::LayoutName& layout) {
  const WriteParams<T> params{Cache::of(cache, layout), Integers(slots), Array<const T>::of(rows), transform,
                              rows.size(0)};
  if (rows.size(1) == kIndexDim) {
    launch<v4_insert_rows<T, 8>, kThreads, 0, kChained>(Target(cache), divide_up(params.count * 8, kThreads), params);
  } else {
    launch<v4_insert_rows<T, 32>, kThreads, 0, kChained>(Target(cache), divide_up(params.count * 32, kThreads), params);
  }
}

void insert_rows(Tensor cache, OptionalTensor slots, Tensor rows, OptionalTensor gain, OptionalTensor positions,
                 OptionalTensor cos_sin, double eps, bool is_hadamard, mla::LayoutName layout) {
  const auto write = rows.dtype().bits == 32 ? launch_write<float> : launch_write<Bf16>;
  write(cache, slots, rows, {data<float>(gain), float(eps), rotation_of(positions, cos_sin), is_hadamard}, layout);
}

// A thread takes one of a row's `pieces`.
struct ReadParams {
  Cache cache;
  Integers slots;
  uint8_t* out;
  int64_t out_stride, count;
  int pieces;
  uint32_t* scales;
};

// Eight channels, as bf16.
__device__ uint4 decoded(Format format, Place place, int channel) {
  if (format == Format::kIndexMxfp4 || format == Format::kV41Fp4) {
    const uint32_t scale = format == Format::kV41Fp4 ? mla::e4m3_as_bf16(0x101 * place.scales[channel / 16])
                                                     : mla::PowerOfTwo(place.scales[channel / 32]).twice;
    return mla::from_e2m1(reinterpret_cast<const uint32_t*>(place.data)[channel / 8], scale);
  }
  if (format == Format::kV4 && channel >= kV4Codes)
    return *reinterpret_cast<const uint4*>(place.data + 2 * channel - kV4Codes);
  if (channel >= kHeadDim) return *reinterpret_cast<const uint4*>(place.scales + 16 + 2 * (channel - kHeadDim));
  const uint2 codes = *reinterpret_cast<const uint2*>(place.data + channel);
  const float scale = format == Format::kV4    ? scale_of(place.scales[channel / 64])
                      : format == Format::kV41 ? scale_of(place.scales[channel / 32])
                                               : reinterpret_cast<const float*>(place.scales)[channel / 128];
  return mla::from_e4m3(codes.x, codes.y, scale);
}

// Dequantises rows to bf16. A slot that is out of range gives zeros.
__global__ void __launch_bounds__(kThreads) v4_gather_rows(const __grid_constant__ ReadParams p) {
  take_turn();
  const int64_t row = thread_number() / p.pieces;
  if (row >= p.count) return;
  const int piece = thread_number() % p.pieces;
  const Place place = p.cache.at(p.slots[row]);
  uint4* out = reinterpret_cast<uint4*>(p.out + row * p.out_stride) + piece;
  const auto read = [&](int i) {
    return place.data ? decoded(p.cache.layout.format, place, 8 * (piece + i * p.pieces)) : uint4{};
  };
  const uint4 first = read(0), second = read(1);
  out[0] = first, out[p.pieces] = second;
}

// Copies the indexer's keys out as they are stored: codes and scales.
__global__ void __launch_bounds__(kThreads) v4_gather_index_keys(const __grid_constant__ ReadParams p) {
  take_turn();
  const int64_t row = thread_number() / p.pieces;
  if (row >= p.count) return;
  const int piece = thread_number() % p.pieces;
  const Place place = p.cache.at(p.slots[row]);
  reinterpret_cast<uint4*>(p.out + row * p.out_stride)[piece] =
      place.data ? reinterpret_cast<const uint4*>(place.data)[piece] : uint4{};
  if (piece == 0) p.scales[row] = place.data ? *reinterpret_cast<const uint32_t*>(place.scales) : 0;
}

template <auto kKernel>
void launch_read(const Tensor& cache, const Tensor& slots, const Tensor& out, uint32_t* scales,
                 const mla::LayoutName& layout = {}) {
  const ReadParams params{
      Cache::of(cache, layout),  Integers(slots), data<uint8_t>(out), out.stride(0) * out.dtype().bits / 8, out.size(0),
      int(out.size(1) / kPiece), scales};
  launch<kKernel, kThreads, 0, kChained>(Target(cache), divide_up(params.count * params.pieces, kThreads), params);
}

void gather_rows(Tensor cache, Tensor slots, Tensor out, mla::LayoutName layout) {
  launch_read<v4_gather_rows>(cache, slots, out, nullptr, layout);
}

void gather_index_keys(Tensor cache, Tensor slots, Tensor codes, Tensor scales) {
  launch_read<v4_gather_index_keys>(cache, slots, codes, data<uint32_t>(scales));
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(insert_rows, attn::v4::insert_rows);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gather_rows, attn::v4::gather_rows);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gather_index_keys, attn::v4::gather_index_keys);
