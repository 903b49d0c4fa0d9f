import enum
import sys
from collections.abc import Iterable

from attn_backend_select._plugin import CUDNN
from attn_backend_select.compat.transformer_engine import _corrections, _params, _rules
from attn_core.plugin import device_facts, ranking, stand_ins

_FLASH = (
    (_rules.FLASH_2, _rules.flash_2, "NVTE_FLASH_ATTN_V2"),
    (_rules.FLASH_3, _rules.flash_3, "NVTE_FLASH_ATTN_V3"),
    (_rules.FLASH_4, _rules.flash_4, "NVTE_FLASH_ATTN_V4"),
)
_LIBRARIES = (CUDNN, _rules.FLASH_2, _rules.FLASH_3, _rules.FLASH_4)
_FLASH_ORDER = {"tcgen05": (4, 3, 2), "wgmma": (3, 4, 2)}  # with neither, FlashAttention-4 is the slower


class FusedAttnBackend(enum.IntEnum):
    F16_arbitrary_seqlen = 1
    FP8 = 2


def _switched_off(*names: str) -> list[str]:
    return [f"{name} is 0" for name in names if not _params.switch(name)]


@stand_ins.beside(_corrections.corrected)
def get_attention_backend(
    attention_params: _params.AttentionParams, *, gpu: str | None = None, assume: Iterable[str] | None = None
) -> _rules.Answer:
    """`(use_flash, flash_version, use_fused, fused_sub_backend, use_unfused, [flash, fused, unfused] are valid)`.

    `gpu` and `assume` describe another machine, as in `attn explain`. With NVTE_DEBUG=1 and NVTE_DEBUG_LEVEL=2 the
    reasons are printed.
    """
    _params.check(attention_params)
    device = _params.device_of(attention_params) if gpu is None else device_facts(gpu)
    given = [assume] if isinstance(assume, str) else assume
    versions = ranking.versions_of(_LIBRARIES, given)
    problem = _rules.Problem(attention_params, device, attention_params.deterministic)

    reasons, flash = {}, {}
    for number, (library, rule, name) in enumerate(_FLASH, start=2):
        unsuited = library.refusal(versions)
        found = [
            *_switched_off("NVTE_FLASH_ATTN", name),
            *([unsuited] if unsuited else rule(problem, versions[library.name])),
        ]
        reasons[f"FlashAttention {number}"], flash[number] = found, None if found else versions[library.name]
    reasons["FusedAttention"] = [*_switched_off("NVTE_FUSED_ATTN"), *_rules.fused(problem, versions[CUDNN.name])]
    reasons["UnfusedDotProductAttention"] = [*_switched_off("NVTE_UNFUSED_ATTN"), *_rules.unfused(problem)]
    is_debugging, level = _params.switch("NVTE_DEBUG", 0), _params.switch("NVTE_DEBUG_LEVEL", 0)
    if is_debugging and level >= 2:
        for backend, found in reasons.items():
            print(f"{backend}: {'; '.join(found) or 'valid'}", file=sys.stderr)

    best = next(filter(None, map(flash.get, _FLASH_ORDER.get(device.tensor_cores or "", (2, 4)))), None)
    kind = FusedAttnBackend.FP8 if problem.is_fp8 else FusedAttnBackend.F16_arbitrary_seqlen
    fused = None if reasons["FusedAttention"] else kind
    return _rules.preferred(attention_params, device, best, fused, not reasons["UnfusedDotProductAttention"])
