// Eight channels of an activation: 16 bytes in memory, fp32 in arithmetic.
#pragma once

#include "attn/common/warp.cuh"

namespace attn {

struct Floats8 {
  float values[8];

  template <class T>
  __device__ static Floats8 of(uint4 words) {
    const float2 a = unpack<T>(words.x), b = unpack<T>(words.y), c = unpack<T>(words.z), d = unpack<T>(words.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  __device__ static Floats8 load(const float* source) {
    const float4 a = __ldg(reinterpret_cast<const float4*>(source)),
                 b = __ldg(reinterpret_cast<const float4*>(source) + 1);
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

  template <class T>
  __device__ uint4 rounded() const {
    const float* x = values;
    return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
  }

  __device__ float sum() const {
    const float* x = values;
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
  }

  __device__ friend Floats8 operator+(Floats8 a, const Floats8& b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) a.values[i] += b.values[i];
    return a;
  }

  __device__ friend Floats8 operator*(Floats8 a, const Floats8& b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) a.values[i] *= b.values[i];
    return a;
  }
};

}  // namespace attn
