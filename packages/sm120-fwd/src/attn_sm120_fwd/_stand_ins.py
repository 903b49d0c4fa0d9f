"""The libraries that this package can stand in for."""

from attn_core.plugin.stand_ins import Module, StandIn

_TWO, _FOUR, _MAGI = (f"attn_sm120_fwd.compat.{name}" for name in ("flash_attn", "flash_attn_cute", "magi"))
# diffusers and TransformerEngine import these whenever FlashAttention is there, and call them in context parallelism.
_KERNELS_OF_TWO = tuple(
    f"{wrapped}_flash_attn{varlen}_{direction}"
    for wrapped in ("", "_wrapped")
    for varlen in ("", "_varlen")
    for direction in ("forward", "backward")
)
_KERNELS_OF_FOUR = ("_flash_attn_fwd", "_flash_attn_bwd", "flash_attn_combine")

FLASH_ATTN = StandIn(
    name="flash_attn",
    distribution=("flash-attn", "2.8.3"),
    modules=(
        Module("flash_attn", _TWO),
        Module("flash_attn.flash_attn_interface", _TWO, lacks=_KERNELS_OF_TWO),
        Module("flash_attn.bert_padding", f"{_TWO}.bert_padding", replaces=()),
        Module("flash_attn.layers"),
        Module("flash_attn.layers.rotary", f"{_TWO}.rotary", replaces=()),
        Module("flash_attn.ops"),
        Module("flash_attn.ops.triton"),
        Module("flash_attn.ops.triton.rotary", f"{_TWO}.rotary", replaces=()),
        Module("flash_attn.cute", _FOUR, replaces=()),
        Module("flash_attn.cute.interface", _FOUR, replaces=(), lacks=_KERNELS_OF_FOUR),
    ),
)

FLASH_ATTN_CUTE = StandIn(
    name="flash_attn_cute",
    distribution=("flash-attn-4", "4.0.0b43"),
    modules=(
        Module("flash_attn"),
        Module("flash_attn.cute", _FOUR),
        Module("flash_attn.cute.interface", _FOUR, lacks=_KERNELS_OF_FOUR),
    ),
)

_FUNCTIONS = ("flex_flash_attn_func", "ffa_fa4_func")
_CONTEXT_PARALLELISM = (
    "calc_attn",
    "dispatch",
    "undispatch",
    "magi_attn_flex_key",
    "magi_attn_flex_dispatch",
    "magi_attn_varlen_key",
    "magi_attn_varlen_dispatch",
)
MAGI_ATTENTION = StandIn(
    name="magi_attention",
    distribution=("magi-attention", "1.1.1"),
    modules=(
        Module("magi_attention", _MAGI, replaces=()),
        Module("magi_attention.api", f"{_MAGI}.api", replaces=_FUNCTIONS[:1], lacks=_CONTEXT_PARALLELISM),
        Module("magi_attention.functional", f"{_MAGI}.functional"),
        Module("magi_attention.functional.fa4", f"{_MAGI}.functional", replaces=_FUNCTIONS[1:]),
        Module("magi_attention.functional.flex_flash_attn", f"{_MAGI}.functional", replaces=_FUNCTIONS[:1]),
    ),
)
