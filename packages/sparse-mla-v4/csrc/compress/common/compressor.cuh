// A compressor: pools the values of an entry's tokens under the softmax of their gates, channel by channel.
// A thread takes four channels. Members are added one by one, in order, so the bits do not depend on which of them
// come from the state and which from the batch.
#pragma once

#include <cuda/std/limits>

#include "cache/common/cache.cuh"

namespace attn::v4 {

struct Quad {
  float x[4];

  __device__ static Quad load(const float* source) {
    const float4 quad = *reinterpret_cast<const float4*>(source);
    return {quad.x, quad.y, quad.z, quad.w};
  }
  __device__ static Quad load(const Bf16* source) {
    const uint2 words = *reinterpret_cast<const uint2*>(source);
    const float2 low = unpack<Bf16>(words.x), high = unpack<Bf16>(words.y);
    return {low.x, low.y, high.x, high.y};
  }
  __device__ void store(float* destination) const {
    *reinterpret_cast<float4*>(destination) = {x[0], x[1], x[2], x[3]};
  }
};

struct Member {
  Quad value, gate;
  bool exists;
};

class Pool {
 public:
  // The loads of several members are under way at once.
  template <class Load>
  __device__ void take(int first, int last, Load load) {
    constexpr int kAtOnce = 8;
    for (int base = first; base < last; base += kAtOnce) {
      Member members[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) members[i] = load(min(base + i, last - 1));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (base + i < last && members[i].exists) add(members[i]);
      }
    }
  }

  __device__ Quad mean() const {
    Quad result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.x[i] = total_[i] == 0 ? 0 : __fdividef(sum_[i], total_[i]);
    return result;
  }

 private:
  static constexpr float kLowest = cuda::std::numeric_limits<float>::lowest();

  __device__ void add(const Member& member) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float gate = member.gate.x[i], smaller = __expf(-fabsf(gate - top_[i]));
      const float weight = gate > top_[i] ? 1 : smaller, kept = gate > top_[i] ? smaller : 1;
      sum_[i] = fmaf(sum_[i], kept, __fmul_rn(weight, member.value.x[i]));
      total_[i] = fmaf(total_[i], kept, weight), top_[i] = fmaxf(top_[i], gate);
    }
  }

  float sum_[4] = {}, total_[4] = {}, top_[4] = {kLowest, kLowest, kLowest, kLowest};
};

// A batch's projections, and the state that keeps them: rows of values and then gates, with `ape` added.
template <class T>
struct Projections {
  Array<const T> values, gates;
  const int64_t* positions;
  const float* ape;
  Array<float> state;  // pages and their rows
  uint32_t pages, page_rows;
  int tokens, ratio, width;

  static Projections of(const Array<const T>& values, const Array<const T>& gates, const Tensor& positions,
                        const Tensor& ape, const Tensor& state) {
    return {values,
            gates,
            data<int64_t>(positions),
            data<float>(ape),
            Array<float>::of(state),
            uint32_t(state.size(0)),
            uint32_t(state.size(1)),
            int(positions.size(0)),
            int(ape.size(0)),
            int(ape.size(1))};
  }

  // `phase` is the token's position modulo the ratio.
  __device__ Member of_batch(int token, int phase, int column) const {
    Member member{Quad::load(values.at(token) + column), Quad::load(gates.at(token) + column), true};
    const Quad bias = Quad::load(ape + phase * width + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) member.gate.x[i] += bias.x[i];
    return member;
  }

  __device__ bool is_kept(int64_t slot) const { return uint64_t(slot) < uint64_t{pages} * page_rows; }

  // By a team of so many threads.
  __device__ void save(int token, int64_t slot, int thread, int threads) const {
    float* row = state.at(slot / page_rows, slot % page_rows);
    const int phase = (positions[token] % ratio + ratio) % ratio;
    for (int column = 4 * thread; column < width; column += 4 * threads) {
      const Member member = of_batch(token, phase, column);
      member.value.store(row + column), member.gate.store(row + width + column);
    }
  }
};

template <class T, int kChannels>
struct Compressor {
  Projections<T> rows;
  BlockTable table;
  Integers sequences, slots;
  Transform transform;
  Cache cache;

  __device__ bool writes_entry(int token) const {
    const int64_t position = rows.positions[token], slot = slots[token];
    return position >= 0 && position % rows.ratio == rows.ratio - 1 && slot >= 0 && slot < cache.slots;
  }

  // Whole warps call this. With two groups, the earlier one gives the first half of its columns.
  __device__ Quad pooled(int token, int channel) const {
    const int64_t last = rows.positions[token], sequence = sequences[token];
    const int members = rows.width / kChannels * rows.ratio, first = max(members - 1 - last, int64_t{0});
    const int stored = members - in_batch(token, members - first);
    const auto column = [&](int member) { return (member >= rows.ratio) * kChannels + channel; };
    Pool pool;
    pool.take(first, stored, [&](int member) {
      const auto [page, row] = table.find(sequence, last - (members - 1 - member));
      const bool exists = uint32_t(page) < rows.pages;
      const float* source = rows.state.at(exists ? page : 0, row) + column(member);
      return Member{Quad::load(source), Quad::load(source + rows.width), exists};
    });
    pool.take(stored, members, [&](int member) {
      return rows.of_batch(token - (members - 1 - member), member - (member >= rows.ratio) * rows.ratio,
                           column(member));
    });
    return pool.mean();
  }

  // By one warp, from the pooled row in shared memory.
  __device__ void finish(int token, const float* pooled) const {
    constexpr int kLanes = kChannels / kPiece;
    Piece piece = Piece::load(pooled + lane_id() % kLanes * kPiece);
    transform.apply<kLanes>(piece, transform.rotation.at(rows.positions[token] + 1 - rows.ratio));
    cache.store<kLanes>(piece, cache.at(lane_id() < kLanes ? slots[token] : -1));
  }

 private:
  // How many of the latest members are the batch's tokens up to this one.
  __device__ int in_batch(int token, int members) const {
    if (!rows.values.data) return 0;
    for (int first = 0; first < members; first += 32) {
      const int back = first + lane_id(), other = max(token - back, 0);
      const bool follows = (back <= token) & (rows.positions[other] == rows.positions[token] - back) &
                           (sequences[other] == sequences[token]);
      if (const uint32_t breaks = __ballot_sync(kWholeWarp, !follows)) return min(first + __ffs(breaks) - 1, members);
    }
    return members;
  }
};

}  // namespace attn::v4
