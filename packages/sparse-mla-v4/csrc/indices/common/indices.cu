// From a selection to the indices that attention takes. A CTA takes a token.
#include "common/arguments.cuh"

namespace attn::v4 {
namespace {

constexpr int kThreads = 256;

struct SlotParams {
  Array<const int> selection;
  BlockTable table;
  Integers sequences;
  Array<int> out;
  int width;
};

// Translates selected entries into cache slots through the block table. What has no slot becomes -1.
__global__ void __launch_bounds__(kThreads) v4_entry_slots(const __grid_constant__ SlotParams p) {
  constexpr int kAtOnce = 4;
  take_turn();
  const int64_t sequence = p.sequences.or_count(blockIdx.x);
  for (int first = threadIdx.x; first < p.width; first += kAtOnce * kThreads) {
    // Look up four entries before storing any, so that the loads overlap.
    int slots[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      slots[i] = p.table.slot(sequence, p.selection.at(blockIdx.x)[min(first + i * kThreads, p.width - 1)]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < p.width) p.out.at(blockIdx.x)[first + i * kThreads] = slots[i];
    }
  }
}

void entry_slots(Tensor selection, Tensor block_table, OptionalTensor sequences, Tensor out, int page_rows) {
  const SlotParams params{Array<const int>::of(selection), BlockTable::of(block_table, page_rows), Integers(sequences),
                          Array<int>::of(out), int(out.size(1))};
  launch<v4_entry_slots, kThreads, 0, kChained>(Target(out), out.size(0), params);
}

struct CombineParams {
  Array<const int> selection;
  const int *counts, *entry_starts, *key_rows;
  const int64_t* positions;
  Array<int> out;
  int* lengths;
  int selected, window;
};

// Lists a token's selected entries, then the keys of its window, then -1 to the end of the row.
__global__ void __launch_bounds__(kThreads) v4_combine_indices(const __grid_constant__ CombineParams p) {
  take_turn();
  const int token = blockIdx.x, entries = min(max(p.counts[token], 0), p.selected);
  const int keys = min(max(p.positions[token], int64_t{-1}), int64_t{p.window} - 1) + 1;
  const int64_t entry_start = p.entry_starts[token], key_start = int64_t{p.key_rows[token]} - keys + 1;
  if (threadIdx.x == 0) p.lengths[token] = entries + keys;
  for (int i = threadIdx.x; i < p.selected + p.window; i += kThreads) {
    const int entry = i < entries ? p.selection.at(token)[i] : -1;
    const bool is_key = i >= entries && i < entries + keys;
    p.out.at(token)[i] = index_or_none(entry >= 0 ? entry_start + entry : is_key ? key_start + i - entries : -1);
  }
}

void combine_indices(Tensor selection, Tensor counts, Tensor entry_starts, Tensor key_rows, Tensor positions,
                     Tensor out, Tensor lengths) {
  const CombineParams params{Array<const int>::of(selection),
                             data<int>(counts),
                             data<int>(entry_starts),
                             data<int>(key_rows),
                             data<int64_t>(positions),
                             Array<int>::of(out),
                             data<int>(lengths),
                             int(selection.size(1)),
                             int(out.size(1) - selection.size(1))};
  launch<v4_combine_indices, kThreads, 0, kChained>(Target(out), out.size(0), params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(entry_slots, attn::v4::entry_slots);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(combine_indices, attn::v4::combine_indices);
