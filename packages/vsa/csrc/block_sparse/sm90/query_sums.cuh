// The workspace in which backward.cuh adds up dq.
#pragma once

#include "common/arguments.cuh"
#include "params.cuh"

namespace attn::vsa {

int64_t query_sums_bytes(const Tensor& q, const Layout& layout);
QuerySums clear_query_sums(const Target& target, const Tensor& q, const Layout& layout, char* workspace);

}  // namespace attn::vsa
