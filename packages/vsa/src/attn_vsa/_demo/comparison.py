"""The error of each method against its density, on the user's own tensors."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from attn_vsa._approximate import approximate_attention
from attn_vsa._attention import video_sparse_attention
from attn_vsa._ops.approximate.cases import relative_errors
from attn_vsa._ops.tiling import Triple

DENSITIES, BUDGET = (0.05, 0.1, 0.2, 0.3, 0.5), 0.05


class Comparison(NamedTuple):
    """An error is the mean of the heads' relative L2 errors."""

    curves: dict[str, list[float]]
    budget_density: float
    budget_error: float

    def table(self) -> str:
        rows = {"density": [f"{x:.0%}" for x in DENSITIES]} | {
            name: [f"{x:.1%}" for x in errors] for name, errors in self.curves.items()
        }
        lines = [f"  {name:24}{''.join(f'{cell:>8}' for cell in cells)}" for name, cells in rows.items()]
        reached = f"the density is {self.budget_density:.1%} and the error {self.budget_error:.1%}"
        return "\n".join([*lines, f"  With max_error={BUDGET}, {reached}."])

    def save(self, path: Path) -> None:
        figure = Figure(figsize=(7, 4.5), layout="constrained")
        axes = figure.add_subplot(xlabel="density", ylabel="error against dense attention")
        for name, errors in self.curves.items():
            axes.plot(DENSITIES, errors, marker="o", label=name)
        axes.plot(self.budget_density, self.budget_error, "k*", markersize=14, label=f"max_error={BUDGET}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.legend()
        figure.savefig(path, dpi=100, format="png")


def compare(q: Tensor, k: Tensor, v: Tensor, grid: Triple, exact: Tensor) -> Comparison:
    def error(out: Tensor) -> float:
        return relative_errors(out, exact).mean().item()

    curves = {
        "video_sparse_attention": [
            error(video_sparse_attention(q, k, v, grid=grid, sparsity=1 - x)) for x in DENSITIES
        ],
        "approximate_attention": [error(approximate_attention(q, k, v, grid=grid, density=x)) for x in DENSITIES],
    }
    out, state = approximate_attention(q, k, v, grid=grid, max_error=BUDGET, return_state=True)
    return Comparison(curves, state.density.mean().item(), error(out))
