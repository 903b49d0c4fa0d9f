"""A generated clip of discs that move over a landscape, as q, k and v."""

import math

import torch

from attn_vsa._ops.tiling import Triple

# Each disc's first and last centre as shares of (height, width), and its colour.
_DISCS = (
    ((0.70, 0.15), (0.30, 0.85), (0.90, 0.25, 0.20)),
    ((0.20, 0.80), (0.25, 0.20), (1.00, 0.85, 0.25)),
    ((0.80, 0.85), (0.80, 0.45), (0.55, 0.30, 0.75)),
)
_RADIUS = 0.16  # of the height
_FOCUS = 16.0  # the logit between two tokens that show the same thing
_REACH = 0.22  # of the height: how far away content still looks alike


def first_disc_token(grid: Triple) -> Triple:
    """The token at the centre of the first disc, in the first frame."""
    (row, column), _, _ = _DISCS[0]
    return 0, int(row * grid[1]), int(column * grid[2])


def _scene(grid: Triple, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's colour, and where its content lies in a space in which discs stand still: both [L, 3]."""
    _, height, width = grid
    aspect = torch.tensor([1, width / height], device=device)
    axes = (torch.linspace(0, 1, side, device=device) for side in grid)
    time, row, column = (axis.reshape(-1, 1) for axis in torch.meshgrid(*axes, indexing="ij"))
    position = torch.cat([row, column], dim=1) * aspect

    is_ground = row > 0.55 + 0.08 * torch.sin(9 * column)
    sky, ground = torch.tensor([[0.55, 0.75, 0.95], [0.35, 0.65, 0.35]], device=device)
    colour = torch.where(is_ground, ground, sky) * (1 - 0.25 * row)
    content = torch.cat([position, 0.3 * time], dim=1)
    for number, disc in enumerate(_DISCS, start=1):
        start, end, paint = (torch.tensor(values, device=device) for values in disc)
        relative = position - torch.lerp(start, end, time) * aspect
        inside = relative.norm(dim=1, keepdim=True) < _RADIUS
        colour = torch.where(inside, paint, colour)
        content = torch.where(inside, torch.cat([relative, torch.full_like(time, 2.0 * number)], dim=1), content)
    return colour, content


def moving_clip(
    grid: Triple, heads: int, head_dim: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """fp32 [1, L, H, D]. Tokens attend to similar content in any frame; v's first three channels are the colour."""
    generator = torch.Generator(device).manual_seed(0)
    colour, content = _scene(grid, device)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def features() -> torch.Tensor:
        """Unit vectors whose products fall off with the distance between two tokens' content."""
        angles = (content @ normal(3, heads * head_dim // 2) / _REACH).view(1, -1, heads, head_dim // 2)
        return torch.cat([angles.cos(), angles.sin()], dim=3) * math.sqrt(2 / head_dim)

    shared = features() * math.sqrt(_FOCUS * math.sqrt(head_dim))
    q, k, v = (x + 0.2 * normal(*shared.shape) for x in (shared, shared, features() * math.sqrt(head_dim)))
    v[..., :3] = colour[:, None]
    return q, k, v
