"""Faults that emulation must catch in the Blackwell kernels. Given a built image's name, this runs cases on it."""

import sys

_OURS, _SHARED = "csrc/block_sparse/sm100/", "_build/include/attn/sm100/tcgen05.cuh"

# The file, what it says, and what is put in its place.
FAULTS = {
    "no-wait-for-tma": (_OURS + "mainloop.cuh", "tcgen05::wait(shared_.loaded[stage.index], stage.parity);", ""),
    "no-wait-for-a-free-stage": (_OURS + "producer.cuh", "shared_.free[stage.index].wait(stage.parity ^ 1);", ""),
    "no-wait-for-scores": (_OURS + "forward.cuh", "lane_.wait(shared_.scores_ready, parity);", ""),
    "no-wait-for-grad-scores": (_OURS + "backward.cuh", "tcgen05::wait(shared_.grad_scores_ready, parity_);", ""),
    "no-wait-for-sums": (_OURS + "mainloop.cuh", "wait(shared_.sums_ready, parity);", ""),
    "no-wait-for-stores": (_SHARED, "tcgen05.wait::st.sync.aligned;", ""),
    "no-wait-for-loads": (_SHARED, "[%32]; tcgen05.wait::ld.sync.aligned;", "[%32];"),
    "too-many-arrivals": (
        _OURS + "pipeline.cuh",
        " weights_ready.init(kConsumerThreads)",
        " weights_ready.init(kThreads)",
    ),
    "too-few-arrivals": (
        _OURS + "pipeline.cuh",
        "grad_scores_ready.init(kConsumerThreads)",
        "grad_scores_ready.init(128)",
    ),
    "wrong-descriptor": (_OURS + "pipeline.cuh", "kTile * 2 * kPanel);", "kTile * kPanel);"),
    "wrong-column": (_OURS + "mainloop.cuh", "step / 2 * 32 + step % 2 * 8", "step * 8"),
    "too-few-columns": (_OURS + "mainloop.cuh", "allocate<Kernel::kColumns>", "allocate<Kernel::kColumns / 2>"),
}

if __name__ == "__main__":
    import torch
    from emulated import posing

    from attn_core._conformance import cases_of, run_case
    from attn_vsa._plugin import SM100

    with posing(sys.argv[1]):
        for case in cases_of(SM100):
            is_typical = case.dtype == torch.bfloat16 and case.dims == {"head_dim": 128, "block_size": 64}
            if is_typical and case.name in ("every_block_listed", "long_lists"):
                print("running", case, flush=True)
                run_case(case, torch.device("cuda", 0))
