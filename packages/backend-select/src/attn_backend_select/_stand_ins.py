"""The library that this package can stand in for."""

from attn_core.plugin.stand_ins import Module, StandIn

_PARENTS = ("transformer_engine", "pytorch", "attention", "dot_product_attention")
PACKAGE = ".".join(_PARENTS)

# It has no distribution, from which other libraries would conclude that TransformerEngine's layers are there.
TRANSFORMER_ENGINE = StandIn(
    name="transformer_engine",
    modules=(
        *(Module(".".join(_PARENTS[:count])) for count in range(1, len(_PARENTS) + 1)),
        Module(
            f"{PACKAGE}.utils", "attn_backend_select.compat.transformer_engine", replaces=("get_attention_backend",)
        ),
    ),
)
