"""`enable_approximate_attention`: follows a pipeline's steps, and gives each layer's attention its layout."""

import inspect
import math
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attn_vsa.integrations import _diffusers_hooks as hooks
from attn_vsa.integrations import _diffusers_models as models
from attn_vsa.integrations._report import Report
from attn_vsa.integrations._run import MIN_TOKENS, Layout, Run, Settings, layer_numbers

_NAME = "_attn_approximation"
_DENSE_SHARE, _DENSE_STEPS = 0.2, 5


class ApproximationControl:
    """What `enable_approximate_attention` returns."""

    def __init__(self, settings: Settings, pipeline: Any) -> None:
        self._run, self._pipeline = Run(settings), None if pipeline is None else weakref.ref(pipeline)
        self._times: list[float] = []
        self._schedule: object = None

    def report(self) -> Report:
        """Of the last run, or of the present one so far."""
        return self._run.report()

    def _is_dense_step(self, time: float) -> bool:
        """Begins a pass. A step is a new timestep; a run begins with a new schedule, or when time turns round."""
        pipeline, times = self._pipeline and self._pipeline(), self._times
        schedule = getattr(getattr(pipeline, "scheduler", None), "timesteps", None)
        if schedule is not self._schedule or (len(times) > 1 and (time - times[-1]) * (times[1] - times[0]) < 0):
            self._schedule = schedule
            times.clear()
            self._run.restart()
        if not times or time != times[-1]:
            times.append(time)
        steps = getattr(pipeline, "_num_timesteps", None) or (None if schedule is None else len(schedule))
        self._run.begin_pass(len(times) - 1, steps)
        return self._run.settings.is_dense_step(len(times) - 1, steps or 0)


class _Patch:
    """The hooks on one transformer."""

    def __init__(self, model: Any, control: ApproximationControl, dense_layers: int | Collection[int] | None) -> None:
        self.control, self._family = control, models.family_of(model)
        self._layers = models.layers_of(model, self._family)
        count = len({number for number, _ in self._layers})
        self._dense = layer_numbers(min(1, count - 1) if dense_layers is None else dense_layers, count)
        self._arguments = list(inspect.signature(type(model).forward).parameters)[1:]
        self._name, self.is_sparse, self._approximates = type(model).__name__, False, False

    def attach(self, model: Any) -> None:
        self.handle = self._own_handle = hooks.handle_of(self)
        self._hook = model.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        self._forwards = [hooks.LayerForward(module, self, n) for n, module in self._layers if n not in self._dense]
        setattr(model, _NAME, self)

    def detach(self, model: Any) -> None:
        self.is_sparse = False
        for each in (self._hook, *self._forwards):
            each.remove()
        delattr(model, _NAME)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model needs a handle of its own."""
        vars(self).update(state, _own_handle=hooks.handle_of(self))

    def _before_forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(self._arguments, args, strict=False)), **kwargs}
        timestep, has_own_pattern = (
            torch.as_tensor(given["timestep"]),
            given.get(self._family.own_pattern or "") is not None,
        )
        self.handle = hooks.begin_pass(
            self._own_handle, timestep, *models.latent_of(model, self._family, given), has_own_pattern
        )
        # A model that is compiled as a whole cannot branch on the step, so there the op makes the dense calls too.
        self.is_sparse = not has_own_pattern if torch.compiler.is_compiling() else self._approximates

    def begin_pass(
        self, timestep: Tensor, tokens: int, grid: Sequence[int], places: Tensor | None, has_own_pattern: bool
    ) -> None:
        run, is_dense_step = self.control._run, self.control._is_dense_step(timestep.double().mean().item())
        reasons = {
            "the model's own sparse pattern": has_own_pattern,
            "fewer than min_tokens": tokens < run.settings.min_tokens,
            "dense_steps": is_dense_step,
        }
        reason = next((name for name, holds in reasons.items() if holds), None)
        for number, _ in self._layers:
            if reason or number in self._dense:
                run.note_dense(number, reason or "dense_layers")
        self._approximates, self._tokens = reason is None, tokens
        found = grid if places is None or reason else models.grid_of(places)
        self._grid = tuple(found) if found and math.prod(found) == tokens else None

    def attend(
        self, layer: int, qkv: tuple[Tensor, Tensor, Tensor], mask: Tensor | None, scale: float | None, is_causal: bool
    ) -> Tensor | None:
        (q, k, v), run, side = qkv, self.control._run, self._family.text
        if not self._approximates:
            return None
        if is_causal or q.shape[1] != k.shape[1] or q.shape[3] != v.shape[3] or q.shape[1] < self._tokens:
            run.note_dense(layer, "attention that is not over the whole latent")
            return None
        if (text := q.shape[1] - self._tokens) and side is None:
            raise ValueError(
                f"{self._name} attends over {q.shape[1]} tokens, of which its latent has {self._tokens}; where the "
                "others lie is not known, so call disable_approximate_attention"
            )
        layout, name = (
            Layout(self._grid, text * (side == "first"), text * (side == "last")),
            self._family is not models.UNKNOWN or None,
        )
        if not text or (ranks := self._ranks()) == 1:
            return run.attend(layer, qkv, mask, scale, layout, name)

        # With context parallelism, each rank has brought a share of the text and a share of the latent.
        parts = (text, self._tokens) if side == "first" else (self._tokens, text)
        shares = [x.tensor_split(ranks) for x in torch.arange(q.shape[1], device=q.device).split(parts)]
        arrival = torch.cat([share for pair in zip(*shares, strict=True) for share in pair])
        if mask is not None:
            run.note_dense(layer, "a mask under context parallelism")
            return None
        q, k, v = (x[:, arrival.argsort()] for x in qkv)
        out = run.attend(layer, (q, k, v), None, scale, layout)
        return None if out is None else out[:, arrival]

    def _ranks(self) -> int:
        parallel = getattr(self._layers[0][1].processor, "_parallel_config", None)
        context = getattr(parallel, "context_parallel_config", None)
        return 1 if context is None else context._flattened_mesh.size()


def _transformers(given: Any) -> tuple[Any, list[Any]]:
    """The pipeline if it is one, and the transformers, from within any wrappers."""
    from diffusers import ModelMixin

    is_pipeline = hasattr(given, "components") and not isinstance(given, nn.Module)
    outer = [x for name, x in given.components.items() if name.startswith("transformer")] if is_pipeline else [given]
    inner = [
        next((m for m in x.modules() if isinstance(m, ModelMixin)), None) for x in outer if isinstance(x, nn.Module)
    ]
    if not (found := list(dict.fromkeys(each for each in inner if each is not None))):
        raise TypeError(
            f"pipeline_or_transformer has type {type(given).__name__}; it takes one of diffusers' transformers, "
            "or a pipeline that has one"
        )
    return given if is_pipeline else None, found


def enable_approximate_attention(
    pipeline_or_transformer: Any,
    *,
    max_error: float | None = None,
    density: float | None = None,
    dense_steps: int | float | None = None,
    dense_layers: int | Collection[int] | None = None,
    min_tokens: int = MIN_TOKENS,
    regroup_steps: int = 1,
    backend: str | None = None,
) -> ApproximationControl:
    """Use `approximate_attention` for the self-attention of a model that was trained densely, in place.

    If this raises, the model is unchanged. Calling it again changes the settings.

    Args:
        pipeline_or_transformer: a pipeline, of which every transformer is changed, or one transformer. It may be
            compiled, or wrapped by PEFT.
        max_error: as for `approximate_attention`.
        density: as for `approximate_attention`.
        dense_steps: the number of first steps that stay dense, or as a float their share. By default a fifth. A
            transformer alone cannot know how many steps there are, so it takes only a number, by default 5.
        dense_layers: the number of first layers, or the indices of the layers, that stay dense. By default the first.
        min_tokens: a latent with fewer stays dense.
        regroup_steps: a layer keeps its grouping of the tokens for so many steps. That is faster, and holds 4 bytes
            for each token, KV head and layer, and twice that with two passes for guidance.
        backend: as for `approximate_attention`.
    """
    pipeline, transformers = _transformers(pipeline_or_transformer)
    if dense_steps is None:
        dense_steps = _DENSE_STEPS if pipeline is None else _DENSE_SHARE
    control = ApproximationControl(
        Settings(max_error, density, dense_steps, min_tokens, regroup_steps, backend), pipeline
    )
    if pipeline is None and isinstance(dense_steps, float) and dense_steps:
        raise ValueError(f"dense_steps is the share {dense_steps}; give the pipeline, or a number of steps as an int")
    patches = [_Patch(model, control, dense_layers) for model in transformers]
    disable_approximate_attention(pipeline_or_transformer)
    for model, patch in zip(transformers, patches, strict=True):
        patch.attach(model)
    return control


def disable_approximate_attention(pipeline_or_transformer: Any) -> None:
    """Undo `enable_approximate_attention`."""
    for model in _transformers(pipeline_or_transformer)[1]:
        if patch := vars(model).get(_NAME):
            patch.detach(model)
