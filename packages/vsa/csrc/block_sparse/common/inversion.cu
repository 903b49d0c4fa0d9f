// A counting sort in three kernels: count each segment's entries by key block, turn the counts into
// cursors and tasks, and write the readers. A segment's lists are written one after the other, so each
// key block's readers ascend however the threads are timed.
//
// With W for the steps that fall to each SM, tasks are ordered and cut so that none ends long after the
// others. Only the cutting affects the sums, and it depends on the lists and the number of SMs alone.
//   - From W / 2 on, a key tile's readers are cut into pieces of at least W / 4. For a pair of tiles, whose
//     partial sums are twice as large, both limits are doubled.
//   - Tasks beyond W / 16 and twice their head's mean go before all others.
//   - The rest go head by head, long ones first. CTAs then sweep a head's queries together, in L2.
#include <algorithm>
#include <cub/block/block_scan.cuh>
#include <limits>

#include "inversion.cuh"

namespace attn::vsa {
namespace {

constexpr int kPiecesPerSm = 4, kHeavyPerSm = 16, kShortestPiece = 8;
constexpr int kMostSegments = 64, kListThreads = 256, kPlanThreads = 512, kLoadsAtOnce = 16;

class Segment {
 public:
  __device__ explicit Segment(const InversionParams& p)
      : row(blockIdx.x / p.segments),
        first(blockIdx.x % p.segments * p.lists_per_segment),
        last(min(first + p.lists_per_segment, p.lists_per_row)),
        cursors(p.cursors + int64_t{blockIdx.x} * p.columns),
        p_(p) {}

  // Calls `visit(column, reader)` for entries `start`, `start + stride`, ... of one of the row's lists.
  template <class Visit>
  __device__ void for_each_entry(int list, int start, int stride, Visit visit) const {
    const int per_head = p_.q_blocks - p_.lists.dense_blocks;
    const int member = list / per_head, block = p_.lists.dense_blocks + list % per_head;
    const int batch = row / p_.kv_heads, head = row % p_.kv_heads * p_.heads_per_kv_head + member;
    const int* entries = p_.lists.entries(batch, head, block);
    const int count = p_.lists.count(batch, head, block);
    for (int i = start; i < count; i += stride) {
      const uint32_t key_block = __ldg(entries + i);
      if (key_block < uint32_t(p_.k_blocks)) {
        visit(key_block >> p_.merge_shift,
              (member * p_.q_blocks + block) << p_.merge_shift | (key_block & p_.merge_shift));
      }
    }
  }

  const int row, first, last;
  int* const cursors;

 private:
  const InversionParams& p_;
};

__global__ void __launch_bounds__(kListThreads) count_readers(const __grid_constant__ InversionParams p) {
  const Segment segment(p);
  for (int block = threadIdx.x; block < p.columns; block += kListThreads) segment.cursors[block] = 0;
  __syncthreads();
  int entries = 0;
  for (int list = segment.first + threadIdx.x / 32; list < segment.last; list += kListThreads / 32) {
    segment.for_each_entry(list, threadIdx.x % 32, 32, [&](int block, int) {
      atomicAdd(segment.cursors + block, 1);
      ++entries;
    });
  }
  entries = __reduce_add_sync(~0u, entries);
  if (threadIdx.x % 32 == 0) atomicAdd(&p.tasks.counters->entries, entries);
}

__global__ void __launch_bounds__(kListThreads) write_readers(const __grid_constant__ InversionParams p) {
  const Segment segment(p);
  int* readers = p.tasks.readers + segment.row * p.tasks.readers_per_row;
  for (int list = segment.first; list < segment.last; ++list) {
    // Of a column's two blocks, a reader's entries for the first go before those for the second.
    for (int side = 0; side <= p.merge_shift; ++side) {
      segment.for_each_entry(list, threadIdx.x, kListThreads, [&](int column, int reader) {
        if ((reader & p.merge_shift) == side) readers[atomicAdd(segment.cursors + column, 1)] = reader;
      });
      __syncthreads();
    }
  }
}

// Queues the task among the heavy ones, in pieces if it is long enough.
__device__ void queue_heavy(const InversionParams& p, Task task, int64_t shortest_piece) {
  // One CTA adds all the pieces, so there are no more of them than each has steps.
  const int count = task.count;
  task.pieces = max(1, min(int(count / shortest_piece), int(sqrtf(count))));
  if (task.pieces > 1) task.first_partial = atomicAdd(&p.tasks.counters->partials, task.pieces);
  Task* queue = p.tasks.heavy + atomicAdd(&p.tasks.counters->heavy, task.pieces);
  for (; task.piece < task.pieces; ++task.piece) {
    task.first = int64_t{count} * task.piece / task.pieces;
    task.count = int64_t{count} * (task.piece + 1) / task.pieces - task.first;
    queue[task.piece] = task;
  }
}

// One CTA a row.
__global__ void __launch_bounds__(kPlanThreads) plan_tasks(const __grid_constant__ InversionParams p) {
  using Scan = cub::BlockScan<int, kPlanThreads>;
  __shared__ Scan::TempStorage scratch;
  __shared__ int bins[kPlanThreads];  // of lengths, from twice the mean down to 0
  const int row = blockIdx.x, dense_readers = p.heads_per_kv_head * p.lists.dense_blocks;
  int* cursors = p.cursors + int64_t{row} * p.segments * p.columns;

  int row_entries = 0;
  for (int first = 0; first < p.columns; first += kPlanThreads) {
    const int block = first + threadIdx.x, segments = block < p.columns ? p.segments : 0;
    int count = 0, start, total;
#pragma unroll kLoadsAtOnce
    for (int i = 0; i < segments; ++i) count += cursors[i * p.columns + block];
    Scan(scratch).ExclusiveSum(count, start, total);
    start += row_entries, row_entries += total;
    for (int group = 0; group < segments; group += kLoadsAtOnce) {
      int counts[kLoadsAtOnce], *cursor = cursors + group * p.columns + block;
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) counts[i] = group + i < segments ? cursor[i * p.columns] : 0;
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; start += counts[i++]) {
        if (group + i < segments) cursor[i * p.columns] = start;
      }
    }
    __syncthreads();
  }

  const int64_t steps = (p.tasks.counters->entries + int64_t{dense_readers} * p.columns * p.rows) << p.split_shift;
  const int64_t shortest_piece = max(steps / (p.pieces_per_sm * p.multiprocessors) + 1, int64_t{kShortestPiece});
  const int mean = dense_readers + row_entries / p.columns + 1;
  const int64_t heavy_from =
      min(2 * shortest_piece, max(steps / (kHeavyPerSm * p.multiprocessors), int64_t{2} * mean) + 1);
  const auto task_of = [&](int tile) {
    const int block = tile >> p.split_shift;
    const int start = cursors[block], end = block + 1 < p.columns ? cursors[block + 1] : row_entries;
    return Task{.row = row, .tile = tile, .readers_start = start, .count = dense_readers + end - start, .pieces = 1};
  };
  const auto bin_of = [&](const Task& task) {
    return bins + int(fmaxf(0, (kPlanThreads - 1) * (1 - .5f * task.count / mean)));
  };

  bins[threadIdx.x] = 0;
  __syncthreads();
  for (int tile = threadIdx.x; tile < p.tasks_per_row; tile += kPlanThreads) atomicAdd(bin_of(task_of(tile)), 1);
  __syncthreads();
  Scan(scratch).ExclusiveSum(bins[threadIdx.x], bins[threadIdx.x]);
  __syncthreads();
  for (int tile = threadIdx.x; tile < p.tasks_per_row; tile += kPlanThreads) {
    Task task = task_of(tile);
    if (task.count >= heavy_from) {
      queue_heavy(p, task, shortest_piece);
      task.tile = -1;
    }
    p.tasks.regular[int64_t{row} * p.tasks_per_row + atomicAdd(bin_of(task), 1)] = task;
  }
}

}  // namespace

Inversion::Inversion(const Lists& lists, const Tiling& queries, const Tiling& keys, int batch, int kv_heads,
                     int heads_per_kv_head, int head_dim, int task_shift, int multiprocessors)
    : params_{.lists = lists,
              .rows = batch * kv_heads,
              .kv_heads = kv_heads,
              .heads_per_kv_head = heads_per_kv_head,
              .q_blocks = queries.blocks(),
              .k_blocks = keys.blocks(),
              .merge_shift = std::max(0, task_shift - keys.tile_shift),
              .tasks_per_row = divide_up(keys.tiles, 1 << task_shift),
              .split_shift = std::max(0, keys.tile_shift - task_shift),
              .lists_per_row = heads_per_kv_head * (queries.blocks() - lists.dense_blocks),
              .multiprocessors = multiprocessors,
              .pieces_per_sm = kPiecesPerSm >> task_shift},
      floats_per_sum_(2 * kTile * head_dim << task_shift) {
  InversionParams& p = params_;
  p.columns = divide_up(p.k_blocks, 1 << p.merge_shift);
  p.lists_per_segment = std::max(kListThreads / 32, (p.lists_per_row + kMostSegments - 1) / kMostSegments);
  p.segments = std::max(1, (p.lists_per_row + p.lists_per_segment - 1) / p.lists_per_segment);
  p.tasks.readers_per_row = int64_t{p.lists_per_row} * lists.max_count;
  p.tasks.regular_count = p.rows * p.tasks_per_row;
  if (p.tasks.readers_per_row > std::numeric_limits<int>::max()) {
    TVM_FFI_THROW(ValueError) << "indices has " << p.tasks.readers_per_row
                              << " entries for each KV head; the backward takes fewer than 2**31";
  }
  const int64_t dense_entries = int64_t{heads_per_kv_head} * lists.dense_blocks * p.columns;
  const int64_t most_steps = p.rows * (p.tasks.readers_per_row + dense_entries) << p.split_shift;
  p.partial_sums = std::min<int64_t>(p.pieces_per_sm * multiprocessors, most_steps / kShortestPiece);
}

uintptr_t Inversion::lay_out(InversionParams& p, uintptr_t next) const {
  const auto reserve = [&]<class T>(T*& array, int64_t count) {
    array = reinterpret_cast<T*>(next);
    next += (count * sizeof(T) + 255) / 256 * 256;
  };
  reserve(p.tasks.counters, 1);
  reserve(p.tasks.arrivals, p.partial_sums * Tasks::kWarps);
  reserve(p.tasks.partials, int64_t{p.partial_sums} * floats_per_sum_ / 4);
  reserve(p.tasks.heavy, kHeavyPerSm * p.multiprocessors + p.partial_sums);
  reserve(p.tasks.regular, p.tasks.regular_count);
  reserve(p.tasks.readers, p.rows * p.tasks.readers_per_row);
  reserve(p.cursors, int64_t{p.rows} * p.segments * p.columns);
  return next;
}

int64_t Inversion::bytes() const {
  InversionParams p = params_;
  return lay_out(p, 0);
}

Tasks Inversion::run(const Target& target, char* workspace) const {
  InversionParams p = params_;
  lay_out(p, reinterpret_cast<uintptr_t>(workspace));
  const size_t zeroed = reinterpret_cast<char*>(p.tasks.partials) - workspace;
  check(cudaMemsetAsync(workspace, 0, zeroed, target.stream), "zeroing the counters");
  launch<count_readers, kListThreads, 0>(target, p.rows * p.segments, p);
  launch<plan_tasks, kPlanThreads, 0>(target, p.rows, p);
  launch<write_readers, kListThreads, 0>(target, p.rows * p.segments, p);
  return p.tasks;
}

Inversion inversion_of(const Tensor& q, const Tensor& k, const Layout& layout, const Lists& lists, int blocks,
                       int task_shift) {
  return Inversion(lists, layout.tiling(q.size(1)), layout.tiling(k.size(1)), k.size(0), k.size(2),
                   q.size(2) / k.size(2), q.size(3), task_shift, blocks);
}

int64_t key_gradients_workspace(Tensor q, Tensor k, OptionalTensor table, Video video, int block_size, Tensor indices,
                                int dense_blocks, int blocks) {
  return inversion_of(q, k, Layout(table, video, block_size), lists_of(indices, {}, dense_blocks), blocks).bytes();
}

}  // namespace attn::vsa

TVM_FFI_DLL_EXPORT_TYPED_FUNC(key_gradients_workspace, attn::vsa::key_gradients_workspace);
