"""Where each image's features go in the prompt, worked out on the host by the installed library's own rules."""

import functools
import hashlib
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..compat import Module, accepts
from ..errors import OptimumExtError, Uncovered

TEXT, NEWLINE = -1, -2  # in a gather index, where other entries are feature rows


@dataclass
class Tile:
    """One input of the vision tower. Idefics3 adds patch positions and, for a padded tile, a patch mask."""

    pixels: Tensor
    positions: Tensor | None = None
    mask: Tensor | None = None

    @functools.cached_property
    def digest(self) -> bytes:
        hashed = hashlib.sha256()
        for part in (self.pixels, self.positions, self.mask):
            if part is not None:
                hashed.update(f"{part.shape}{part.dtype}".encode())
                hashed.update(part.contiguous().view(torch.uint8).numpy().data)
        return hashed.digest()


@dataclass
class Image:
    """Prompt token `t` is the sum over taps of `weights[t]` times feature row `index[t]` of these tiles."""

    tiles: list[Tile]
    index: Tensor  # [tokens, taps]
    weights: Tensor | None = None  # None for one tap

    @functools.cached_property
    def key(self) -> int:
        """A negative number that stands for this content among token ids."""
        layout = [part.numpy().tobytes() for part in (self.index, self.weights) if part is not None]
        digest = hashlib.sha256(b"".join([*(tile.digest for tile in self.tiles), *layout])).digest()
        return -1 - (int.from_bytes(digest[:8], "big") >> 1)


def tile_tokens(config: Any) -> int:
    """How many feature rows one tile gives."""
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    if hasattr(config, "scale_factor"):
        return patches // config.scale_factor**2
    has_class_token = config.vision_config.model_type == "clip_vision_model"
    return patches + has_class_token - (config.vision_feature_select_strategy == "default")


def find(body: Module, inputs: dict[str, Any]) -> list[Image]:
    """The images among a processor's outputs, in the order in which the prompts use them."""
    pixels = inputs.get("pixel_values")
    if pixels is None or not pixels.numel():
        return []
    size = body.config.vision_config.image_size
    if tuple(pixels.shape[-2:]) != (size, size):
        raise Uncovered("its images are not of the vision tower's size")
    pixels = pixels.detach().cpu()
    whole = torch.arange(tile_tokens(body.config))[:, None]
    if hasattr(body, "connector"):
        return [Image([tile], whole) for tile in _idefics_tiles(body, pixels, inputs.get("pixel_attention_mask"))]
    if hasattr(body, "image_newline"):
        return _any_resolution(body, pixels, inputs)
    return [Image([Tile(tile)], whole) for tile in pixels]


def _idefics_tiles(body: Module, pixels: Tensor, pixel_mask: Tensor | None) -> list[Tile]:
    embeddings = body.vision_model.embeddings
    patch, side = embeddings.patch_size, embeddings.num_patches_per_side
    pixels = pixels.flatten(0, 1)
    masks = None if pixel_mask is None else pixel_mask.cpu().flatten(0, 1)
    # The rule for patch positions differs between versions. Run the installed one on a stand-in that returns them.
    stand_in = SimpleNamespace(
        patch_size=patch,
        num_patches_per_side=side,
        patch_embedding=lambda _: torch.zeros(1, 1, side, side),
        position_embedding=lambda positions: positions[..., None],
    )
    tiles = []
    for place, tile in enumerate(pixels):
        if not tile.any():  # the processor's padding
            continue
        keep = torch.ones(side, side, dtype=torch.bool)
        if masks is not None and not masks[place].all():
            keep = masks[place].unfold(0, patch, patch).unfold(1, patch, patch).sum((2, 3)) > 0
        positions = type(embeddings).forward(stand_in, tile[None], keep[None]).long().flatten()
        tiles.append(Tile(tile, positions, None if keep.all() else keep.flatten()))
    return tiles


def _any_resolution(body: Module, pixels: Tensor, inputs: dict[str, Any]) -> list[Image]:
    config, library = body.config, sys.modules[type(body).pack_image_features.__module__]
    if inputs.get("image_sizes") is None:
        raise OptimumExtError("This model needs image_sizes beside pixel_values. Pass all of the processor's output.")
    sizes = torch.as_tensor(inputs["image_sizes"]).tolist()
    per_row = inputs.get("batch_num_images")  # OneVision cuts an image into tiles only if it is alone in its row
    per_row = [1] * len(sizes) if per_row is None else torch.as_tensor(per_row).tolist()
    alone = [count == 1 for count in per_row for _ in range(count)]
    images, used = [], 0
    for number, (size, is_cut) in enumerate(zip(sizes, alone, strict=False)):
        shape = library.get_anyres_image_grid_shape(size, config.image_grid_pinpoints, config.vision_config.image_size)
        rows, columns = shape if is_cut else (0, 0)
        count = 1 + rows * columns
        tiles = pixels[number, :count] if pixels.ndim == 5 else pixels[used : used + count]
        if len(tiles) != count:
            raise OptimumExtError(f"An image of size {size} needs {count} tiles, but pixel_values has {len(tiles)}.")
        used += count
        images.append(Image([Tile(tile) for tile in tiles], *_layout(body, size, rows, columns)))
    return images


def _layout(body: Module, size: list[int], rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
    """Send coordinates through the library's own packing, in place of features, and see where they land.

    Each token comes out as (feature row, y, x). OneVision shrinks large grids bilinearly, which leaves y and x
    fractional: they then name four neighbours and their weights.
    """
    config, tokens = body.config, tile_tokens(body.config)
    side = config.vision_config.image_size // config.vision_config.patch_size
    if rows and tokens != side * side:
        raise Uncovered("its vision_feature_select_strategy does not give a square grid")
    ids = torch.arange((1 + rows * columns) * tokens).view(-1, tokens)
    grid = ids[1:].view(rows, columns, side, side).permute(0, 2, 1, 3).reshape(rows * side, columns * side)
    marks = torch.full((ids.numel(), 3), -1.0, dtype=torch.float64)
    marks[:, 0] = ids.flatten()
    marks[grid.flatten(), 1:] = torch.cartesian_prod(*(torch.arange(n, dtype=torch.float64) for n in grid.shape))
    names = ("vision_aspect_ratio", "vision_feature_select_strategy")
    settings = {name: getattr(config, name) for name in names if accepts(body.pack_image_features, name)}
    newline = torch.tensor([NEWLINE, -1, -1], dtype=torch.float64)
    packed = body.pack_image_features([marks.view(-1, tokens, 3)], [size], image_newline=newline, **settings)[0][0]
    packed = packed.reshape(-1, 3)  # transformers 4.55 flattens a lone OneVision tile
    index, places = packed[:, :1].long(), packed[:, 1:]
    if torch.equal(places, places.round()):
        on_grid = places[:, 0] >= 0
        index[on_grid, 0] = grid[tuple(places[on_grid].long().T)]
        return index, None
    on_grid = (places[:, :1] >= 0).expand(-1, 4)
    corners = places.floor()[:, None] + torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    weights = (1 - (corners - places[:, None]).abs()).prod(-1).float()
    y, x = (corners[..., axis].long().clamp(0, grid.shape[axis] - 1) for axis in (0, 1))
    return torch.where(on_grid, grid[y, x], index), weights
