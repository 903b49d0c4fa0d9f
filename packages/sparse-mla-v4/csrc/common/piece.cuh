// A row in registers: each of a team of neighbouring lanes holds a piece of 16 channels.
// Functions that take a team's size exchange values, so the whole warp must call them.
#pragma once

#include "attn/common/floats.cuh"
#include "arguments.cuh"

namespace attn::v4 {

inline constexpr int kPiece = 16;
inline constexpr float kCacheFloor = 1e-4f;

template <int kLanes>
__device__ float row_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) x += __shfl_xor_sync(kWholeWarp, x, distance);
  return x;
}

struct Piece {
  float x[kPiece];

  __device__ static Piece of(uint4 first, uint4 second) {
    const Floats8 low = Floats8::of<Bf16>(first), high = Floats8::of<Bf16>(second);
    Piece piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) piece.x[i] = low.values[i], piece.x[8 + i] = high.values[i];
    return piece;
  }

  __device__ static Piece load(const Bf16* source) {
    return of(reinterpret_cast<const uint4*>(source)[0], reinterpret_cast<const uint4*>(source)[1]);
  }

  __device__ static Piece load(const float* source) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPiece; i += 4) {
      const float4 quad = *reinterpret_cast<const float4*>(source + i);
      piece.x[i] = quad.x, piece.x[i + 1] = quad.y, piece.x[i + 2] = quad.z, piece.x[i + 3] = quad.w;
    }
    return piece;
  }

  __device__ void store(void* bf16) const {
#pragma unroll
    for (int i = 0; i < kPiece; i += 8) {
      static_cast<uint4*>(bf16)[i / 8] = {pack<Bf16>(x[i], x[i + 1]), pack<Bf16>(x[i + 2], x[i + 3]),
                                          pack<Bf16>(x[i + 4], x[i + 5]), pack<Bf16>(x[i + 6], x[i + 7])};
    }
  }

  __device__ void round() {
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      const float2 pair = unpack<Bf16>(pack<Bf16>(x[i], x[i + 1]));
      x[i] = pair.x, x[i + 1] = pair.y;
    }
  }

  __device__ float squares() const {
    float sum = 0;
#pragma unroll
    for (float each : x) sum = fmaf(each, each, sum);
    return sum;
  }

  __device__ void scale(float factor, const float* gain) {
    const Piece gains = load(gain);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) x[i] = x[i] * factor * gains.x[i];
  }

  // Turns the last 64 channels of the team's row forwards (1) or back (-1), unless `cos_sin` is null.
  // Each product is rounded by itself, so that the bits are the reference's.
  template <int kLanes, int kDirection = 1>
  __device__ void rotate(const float* cos_sin) {
    const int first = (lane_id() % kLanes - (kLanes - mla::kRotaryDim / kPiece)) * kPiece / 2;
    if (!cos_sin || first < 0) return;
    const Floats8 cos = Floats8::load(cos_sin + first), sin = Floats8::load(cos_sin + mla::kRotaryDim / 2 + first);
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) {
      const float a = x[2 * i], b = x[2 * i + 1], c = cos.values[i], s = kDirection * sin.values[i];
      x[2 * i] = __fmul_rn(a, c) - __fmul_rn(b, s), x[2 * i + 1] = __fmul_rn(a, s) + __fmul_rn(b, c);
    }
  }

  // The orthonormal Walsh-Hadamard transform of 128 channels, the nearest pairs first.
  __device__ void hadamard() {
#pragma unroll
    for (int distance = 1; distance < kPiece; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        if (i & distance) continue;
        const float a = x[i], b = x[i + distance];
        x[i] = a + b, x[i + distance] = a - b;
      }
    }
#pragma unroll
    for (int distance = 1; distance < kIndexDim / kPiece; distance *= 2) {
      const float sign = lane_id() & distance ? -1 : 1;
#pragma unroll
      for (float& each : x) each = fmaf(sign, each, __shfl_xor_sync(kWholeWarp, each, distance));
    }
#pragma unroll
    for (float& each : x) each *= 0.08838834764831845f;
  }

  // The bits of the team's largest magnitude. Unlike fmaxf, it keeps a NaN.
  template <int kLanes>
  __device__ uint32_t largest(float floor) const {
    const auto larger = [](float a, float b) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    };
    float top = floor;
#pragma unroll
    for (float each : x) top = larger(top, fabsf(each));
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      top = larger(top, __shfl_xor_sync(kWholeWarp, top, distance));
    return __float_as_uint(top);
  }
};

// What happens to a row on its way to a quantiser. If anything does, it is rounded to bf16 once, at the end.
struct Transform {
  const float* gain;
  float eps;
  Rotation rotation;
  bool is_hadamard;

  template <int kLanes>
  __device__ void apply(Piece& piece, const float* cos_sin) const {
    if (gain) {
      const float mean = row_sum<kLanes>(piece.squares()) / (kLanes * kPiece);
      piece.scale(rsqrtf(mean + eps), gain + lane_id() % kLanes * kPiece);
    }
    piece.rotate<kLanes>(cos_sin);
    if (kLanes * kPiece == kIndexDim && is_hadamard) piece.hadamard();
    if (gain || rotation.cos_sin || is_hadamard) piece.round();
  }
};

}  // namespace attn::v4
