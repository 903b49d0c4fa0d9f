// Launches FastVideo's forward for sm_100a, whose source build.py has been given.
#include "block_sparse_launch_sm100a.cuh"

extern "C" int launch(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v, __nv_bfloat16* out,
                      const int* indices, const int* counts, const int* lengths, int heads, int blocks, int width) {
  return launch_block_sparse_sm100a({q, k, v, nullptr, out, nullptr, indices, counts, lengths, 1, heads, blocks * BLOCK,
                                     HEAD_DIM, blocks, width, 1 / std::sqrt(float(HEAD_DIM))},
                                    nullptr);
}
