"""The plugins inside the real vLLM and SGLang on a CPU, from their loaders to their attention and indexer modules."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import libraries
import pytest

HERE = Path(__file__).parents[1]


def check(engine, arguments, **environment):
    settings = {"ATTN_REPLACE": engine, "GLOO_SOCKET_IFNAME": "lo", **environment}
    return libraries.run(HERE / f"{engine}_checks.py", engine, arguments=arguments.split(), **settings)


@pytest.mark.parametrize("arguments", ["dsa fp8_ds_mla", "dsa fp8_ds_mla 8.0"])
def test_vllm(arguments):
    assert check("vllm", arguments).count("attn-kernels replaces the sparse attention") == 1


@pytest.mark.parametrize("arguments", ["v4", "dsa auto 8.9"])
def test_vllm_with_two_ranks(arguments, tmp_path):
    def rank(number):
        return check("vllm", arguments, RANK=str(number), WORLD_SIZE="2", STORE=str(tmp_path / "store"))

    with ThreadPoolExecutor() as pool:
        assert all("attn-kernels replaces" in log for log in pool.map(rank, range(2)))


@pytest.mark.parametrize(("arguments", "capability"), [("v4", "9.0"), ("dsa fp8_e4m3", "8.9"), ("dsa bfloat16", "9.0")])
def test_sglang(arguments, capability):
    check("sglang", arguments, CAPABILITY=capability)


UNTRIED = """
import importlib, sys
from dataclasses import replace
importlib.import_module(f"{sys.argv[1]}_on_cpu")
from attn_sparse_mla_v4 import _engines

engine = replace(getattr(_engines, sys.argv[1].upper()), tried=("0.1",))
assert engine.refusal() is None, engine.refusal()
if engine.name == "vllm":
    from vllm.plugins import load_general_plugins
    load_general_plugins()
assert not any(name.startswith("attn_sparse_mla_v4.integrations._" + engine.name) for name in sys.modules)
"""


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engine_has_every_hook_and_without_the_switch_stays_as_it_is(engine):
    libraries.run(UNTRIED, engine, arguments=[engine], PYTHONPATH=str(HERE))


V41_ROWS = """
import sglang_on_cpu, torch
from sglang.kernels.ops.attention.dsv4.dequant_k_cache import dequantize_k_cache_paged_v41
from attn_sparse_mla_v4 import allocate_cache, read_cache, write_cache

names = {"v4.1": "v41_new", "v4.1-split": "v41", "v4.1-fp4": "v41_fp4_new", "v4.1-fp4-split": "v41_fp4"}
for layout, theirs in names.items():
    cache, slots = allocate_cache(2, 64, layout), torch.tensor([0, 77, 127])
    write_cache(cache, slots, torch.randn(3, 512), layout=layout)
    rows = dequantize_k_cache_paged_v41(cache.flatten(1).contiguous(), slots, 64, layout=theirs)
    assert torch.equal(rows[:, 0], read_cache(cache, slots, layout=layout)), layout
"""


def test_sglang_reads_our_v41_rows():
    libraries.run(V41_ROWS, "sglang", PYTHONPATH=str(HERE))
