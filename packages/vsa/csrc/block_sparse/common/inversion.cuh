// Turns "the key blocks of each query block" into the tasks of the key-gradient kernel, on the device.
#pragma once

#include "common/arguments.cuh"

namespace attn::vsa {

struct InversionParams {
  Lists lists;
  int rows, kv_heads, heads_per_kv_head;  // a row is one batch's KV head
  int q_blocks, k_blocks;
  // A column has one list of readers. It is a key block, or two that are so small that they share a task.
  int columns, merge_shift;
  int tasks_per_row, split_shift;   // log2 of a column's tasks
  int lists_per_row;                // the dense ones aside
  int segments, lists_per_segment;  // one CTA reads one segment of a row's lists
  int multiprocessors, pieces_per_sm;
  int partial_sums;  // for which there is room
  int* cursors;      // [rows, segments, columns]
  Tasks tasks;
};

// A `task_shift`, which is log2 of the key tiles in a task.
inline constexpr int kTilePairs = 1;

class Inversion {
 public:
  Inversion(const Lists& lists, const Tiling& queries, const Tiling& keys, int batch, int kv_heads,
            int heads_per_kv_head, int head_dim, int task_shift, int multiprocessors);

  int64_t bytes() const;
  Tasks run(const Target& target, char* workspace) const;

 private:
  // Points the parameters into the workspace, and returns its end.
  uintptr_t lay_out(InversionParams& params, uintptr_t workspace) const;

  InversionParams params_;
  int floats_per_sum_;
};

Inversion inversion_of(const Tensor& q, const Tensor& k, const Layout& layout, const Lists& lists, int blocks,
                       int task_shift = 0);

}  // namespace attn::vsa
