"""Collects the indexers' losses during a model's forward, and adds them to its output."""

from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from attn_core.plugin import checks

FORMS = ("sparse", "dense")


class IndexerLosses:
    def __init__(self, form: str | None, weight: float) -> None:
        if form is not None and not (isinstance(form, str) and form in FORMS):
            raise ValueError(f"indexer_loss is {form!r}; it takes 'sparse', 'dense' or None")
        checks.check_number("indexer_loss_weight", weight)
        self.form, self._weight = form, weight
        self._sums: list[tuple[Tensor, Tensor | int]] | None = None
        self._needs_gradients = False

    def attach(self, model: nn.Module) -> None:
        """In place of those of an earlier call."""
        if isinstance(earlier := getattr(model.forward, "func", None), MethodType) and isinstance(
            earlier.__self__, IndexerLosses
        ):
            model.forward = model.forward.args[0]  # type: ignore[attr-defined]
        if self.form is not None:  # not by hooks, which PEFT skips
            model.forward = update_wrapper(partial(self._around, model.forward), model.forward)

    def is_wanted(self, module: nn.Module) -> bool:
        """Checkpointing repeats a layer after the model's forward, and must then do the same."""
        if self.form is None or not module.training:
            return False
        if self._sums is not None and self._needs_gradients and not torch.is_grad_enabled():
            raise ValueError(
                f"indexer_loss is {self.form!r}, whose gradient reentrant checkpointing would lose; "
                "it takes checkpointing with use_reentrant=False"
            )
        return torch.is_grad_enabled()

    def add(self, of_tokens: Tensor, real_tokens: Tensor | int) -> None:
        if self._sums is not None:
            self._sums.append((of_tokens.sum(), real_tokens))
        elif torch._C._current_graph_task_id() == -1:
            raise ValueError(
                f"indexer_loss is {self.form!r}, but a part of the model was called by itself; "
                "it takes a call of the model that was enabled"
            )

    def _around(self, forward: Callable[..., Any], /, *arguments: object, **options: Any) -> Any:
        sums: list[tuple[Tensor, Tensor | int]] = []
        self._sums, self._needs_gradients = sums, torch.is_grad_enabled()
        try:
            output = forward(*arguments, **options)
        finally:
            self._sums = None
        if not sums:
            return output
        if not isinstance(output, dict):
            raise ValueError(f"return_dict is False; with indexer_loss={self.form!r} it takes True")
        # Under gradient accumulation, the trainer says by how much a step's sums are divided.
        count, device = options.get("num_items_in_batch"), output.get("loss", sums[-1][0]).device
        means = [
            (total / torch.as_tensor(tokens if count is None else count).to(total.device).clamp(min=1)).to(device)
            for total, tokens in sums
        ]
        output["indexer_loss"] = torch.stack(means).sum()
        if "loss" in output:
            output["loss"] = output["loss"] + self._weight * output["indexer_loss"]
        return output
