"""`enable_vsa` together with offloading, PEFT and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from wan_models import call, diffusers, gate_weights, wan, with_gradients

from attn_vsa.integrations.diffusers import disable_vsa, enable_vsa

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

CPU, GATES = torch.device("cpu"), gate_weights()


def sparse(latent=(5, 12, 20), sparsity=0.5, **options):
    enable_vsa(model := wan(), sparsity=sparsity, gates=GATES, **options)
    return call(model, latent)


def offload(model, kind, folder=None):
    if kind == "sequential":
        accelerate.cpu_offload(model, CPU)
    else:
        blocks = 2 if kind == "block_level" else None
        model.enable_group_offload(CPU, CPU, kind, blocks, offload_to_disk_path=folder and str(folder))


@pytest.mark.parametrize("gates_first", [False, True])
@pytest.mark.parametrize("kind", ["sequential", "block_level", "leaf_level"])
@torch.no_grad()
def test_gates_are_offloaded_with_the_model(kind, gates_first):
    model = wan()
    stock = call(model)
    steps = [lambda: offload(model, kind), lambda: enable_vsa(model, sparsity=0.5, gates=GATES)]
    for step in steps[:: -1 if gates_first else 1]:
        step()
    torch.testing.assert_close(call(model), sparse())
    gate = model.blocks[1].to_gate_compress
    if kind == "sequential":
        assert gate.weight.is_meta
    else:
        leader = gate if kind == "leaf_level" else model.blocks[1]
        group = leader._diffusers_hook.get_hook("group_offloading").group
        assert any(gate in each.modules() for each in group.modules)
    torch.testing.assert_close(disable_vsa(model), GATES)
    torch.testing.assert_close(call(model), stock)


@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
@torch.no_grad()
def test_gates_must_precede_offloading_to_disk(kind, tmp_path):
    model = wan()
    stock = call(model)
    enable_vsa(model, sparsity=0.5, gates=GATES)
    offload(model, kind, tmp_path)
    enable_vsa(model, sparsity=0.5, dense_layers=1)
    torch.testing.assert_close(call(model), sparse(dense_layers=1))
    torch.testing.assert_close(disable_vsa(model), GATES)
    with pytest.raises(ValueError, match="offloaded to disk already; add gates first"):
        enable_vsa(model, sparsity=0.5, gates=GATES)
    torch.testing.assert_close(call(model), stock)


@torch.no_grad()
def test_an_offloaded_model_finds_its_own_gates(tmp_path):
    enable_vsa(model := wan(), sparsity=0.5, gates=GATES)
    model.save_pretrained(tmp_path)
    offload(model := diffusers.WanTransformer3DModel.from_pretrained(tmp_path), "sequential")
    enable_vsa(model, sparsity=0.5)
    torch.testing.assert_close(call(model), sparse())


def test_a_model_without_weights_takes_no_gates():
    with pytest.raises(ValueError, match="on the meta device, which would lose the gates"):
        enable_vsa(wan().to("meta"), sparsity=0.5, gates=GATES)


def lora():
    return peft.LoraConfig(r=2, target_modules=["to_q", "to_v"])


def trained_gates(model):
    names = [name for name in with_gradients(model)[1] if "to_gate_compress" in name]
    torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=1).step()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)
    return len(names)


@pytest.mark.parametrize("gates_first", [False, True])
def test_trainable_gates_learn_and_travel_with_an_adapter(gates_first, tmp_path):
    model, config = wan(), lora()
    steps = [lambda: model.add_adapter(config), lambda: enable_vsa(model, sparsity=0.5, trainable_gates=True)]
    for step in steps[:: -1 if gates_first else 1]:
        step()
    assert trained_gates(model) == 4
    assert config.modules_to_save is None
    model.save_lora_adapter(tmp_path)
    file, expected = tmp_path / "pytorch_lora_weights.safetensors", call(model)
    enable_vsa(model, sparsity=0.5, trainable_gates=True)
    torch.testing.assert_close(call(model), expected)

    enable_vsa(before := wan(), sparsity=0.5, gates=file)
    before.load_lora_adapter(str(file), prefix=None, use_safetensors=True)
    torch.testing.assert_close(call(before), expected)
    for reads_metadata in (None, True):
        (after := wan()).load_lora_adapter(str(file), prefix=None, use_safetensors=reads_metadata)
        enable_vsa(after, sparsity=0.5)
        with pytest.raises(ValueError, match="has gates that were dropped in loading it"):
            call(after)
    enable_vsa(after, sparsity=0.5, gates=False)
    assert not torch.allclose(call(after), expected, atol=1e-4)
    enable_vsa(after, sparsity=0.5, gates=file)
    torch.testing.assert_close(call(after), expected)

    gates = disable_vsa(model)
    assert model.peft_config["default"].modules_to_save is None
    enable_vsa(model, sparsity=0.5, gates=gates)
    torch.testing.assert_close(call(model), expected)


def test_the_gates_of_dense_layers_stay_frozen():
    enable_vsa(model := wan(), sparsity=0.5, trainable_gates=True, dense_layers=1)
    assert trained_gates(model) == 2
    model.add_adapter(lora())
    assert trained_gates(model) == 2


def test_a_model_that_peft_has_wrapped(tmp_path):
    model = peft.get_peft_model(wan(), lora())
    enable_vsa(model, sparsity=0.5, gates=GATES, trainable_gates=True)
    torch.testing.assert_close(call(model), sparse())
    assert trained_gates(model) == 4
    model.save_pretrained(tmp_path)
    enable_vsa(restored := wan(), sparsity=0.5, gates=tmp_path)
    torch.testing.assert_close(call(peft.PeftModel.from_pretrained(restored, tmp_path)), call(model))


@torch.no_grad()
def test_a_model_that_has_run_compiled():
    torch._dynamo.reset()
    model = torch.compile(wan(), backend="eager", fullgraph=True)
    stock = call(model)
    enable_vsa(model, sparsity=0.5, gates=GATES, dense_layers=1)
    torch.testing.assert_close(call(model), sparse(dense_layers=1))
    disable_vsa(model)
    torch.testing.assert_close(call(model), stock)


@torch.no_grad()
def test_dynamic_blocks_share_one_graph_for_all_sizes_and_sparsities():
    torch._dynamo.reset()
    model, counter = wan(), CompileCounter()
    control = enable_vsa(model, sparsity=0.5, gates=GATES)
    model.compile_repeated_blocks(backend=counter, dynamic=True)
    for latent, control.sparsity in (((5, 18, 22), 0.5), ((6, 14, 26), 0.5), ((5, 12, 20), 0.7)):
        torch.testing.assert_close(call(model, latent), sparse(latent, control.sparsity))
    assert counter.frame_count == 1
