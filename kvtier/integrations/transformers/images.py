"""The images of a prompt: where each lies, its digest, and its features for a part of the prompt.

An image stands in `input_ids` as a run of the model's image token. Its pixels are one entry of `pixel_values`, or,
with `image_grid_thw`, as many entries as its grid has patches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch

from kvtier import KVTierError

IMAGE_INPUTS = ("pixel_values", "image_grid_thw", "mm_token_type_ids")


@dataclass(frozen=True, slots=True)
class Image:
    """One image of a prompt, whose tokens are those from `start` to `stop`."""

    start: int
    stop: int
    pixels: torch.Tensor
    grid: torch.Tensor | None
    has_token_types: bool
    """Whether `mm_token_type_ids` was given. Without it, a model with M-RoPE gives an image the positions of text."""

    def digest(self) -> str:
        pixels, grid = self.pixels.detach().cpu().contiguous(), None if self.grid is None else self.grid.tolist()
        state = sha256(f"{pixels.dtype} {list(pixels.shape)} {grid} {self.has_token_types}".encode())
        state.update(pixels.view(-1).view(torch.uint8).numpy().data)
        return state.hexdigest()


def media_token_ids(config: Any) -> list[int]:
    """Return the tokens that stand for an image, a video or a sound."""
    given = (getattr(config, f"{medium}_token_id", None) for medium in ("image", "video", "audio"))
    return [token for token in given if token is not None] if config.get_text_config(decoder=True) is not config else []


def find_images(config: Any, prompts: Sequence[torch.Tensor], options: Mapping[str, Any]) -> list[list[Image]]:
    """Return the images of each prompt, given its tokens without padding."""
    pixels, grids, token_types = (options.get(name) for name in IMAGE_INPUTS)
    given = [name for name in IMAGE_INPUTS if options.get(name) is not None]
    if given and getattr(config, "image_token_id", None) not in media_token_ids(config):
        raise KVTierError(f"{given[0]} cannot be used, since the model has no image token.")
    if wrong := [name for name in given if not isinstance(options[name], torch.Tensor)]:
        raise KVTierError(f"{wrong[0]} must be a tensor, not {type(options[wrong[0]]).__name__}.")
    if pixels is None:
        if grids is not None or (token_types is not None and token_types.any()):
            raise KVTierError(f"{given[0]} describes an image, but pixel_values is missing.")
        return [[] for _ in prompts]
    if pixels.ndim < 2 or (grids is not None and (grids.ndim != 2 or not (grids > 0).all())):
        raise _mismatch("it needs an entry for each image or patch, and image_grid_thw a row of sizes for each image")
    is_image = [tokens == config.image_token_id for tokens in prompts]
    if token_types is not None:
        marked = [own[-len(tokens) :].long().tolist() for own, tokens in zip(token_types, prompts, strict=False)]
        if marked != [marks.long().tolist() for marks in is_image]:
            raise KVTierError("mm_token_type_ids must be 1 at the image tokens of input_ids, and 0 elsewhere.")
    places = [(number, at) for number, marks in enumerate(is_image) for at in marks.nonzero()[:, 0].tolist()]
    sizes = [1] * len(pixels) if grids is None else grids.prod(-1).tolist()
    # Each entry of `pixel_values` makes the same number of tokens, which is a fraction where patches are merged.
    if not places or sum(sizes) != len(pixels) or not sizes or any(size * len(places) % len(pixels) for size in sizes):
        raise _mismatch(f"{len(places)} image tokens do not fit {len(sizes)} images")
    found: list[list[Image]] = [[] for _ in prompts]
    first = 0
    for number, own in enumerate(pixels.split(sizes)):
        count = len(own) * len(places) // len(pixels)
        (prompt, start), last = places[first], places[first + count - 1]
        if last != (prompt, start + count - 1):
            raise _mismatch(f"the {count} tokens of image {number} are not next to each other")
        grid = None if grids is None else grids[number : number + 1]
        found[prompt].append(Image(start, start + count, own, grid, token_types is not None))
        first += count
    return found


def image_inputs(images: Sequence[Image]) -> dict[str, torch.Tensor]:
    """Return the arguments with which a model takes these images."""
    grids = [image.grid for image in images if image.grid is not None]
    pixels = {"pixel_values": torch.cat([image.pixels for image in images])}
    return pixels | ({"image_grid_thw": torch.cat(grids)} if grids else {})


class ImageFeatures:
    """The output of a model's image encoder for some images, with one row for each of their tokens."""

    def __init__(self, core: Any, images: Sequence[Image]) -> None:
        inputs = {name: tensor.to(core.device) for name, tensor in image_inputs(images).items()}
        with torch.no_grad():
            output = core.base_model.get_image_features(**inputs, return_dict=True)
        counts, expected = [len(own) for own in output.pooler_output], [image.stop - image.start for image in images]
        if counts != expected:
            raise _mismatch(f"the images make {counts} tokens, but have {expected}")
        self._output_type = type(output)
        self._positions = torch.cat([torch.arange(image.start, image.stop) for image in images])
        self.rows = torch.cat(list(output.pooler_output))
        self._is_stacked = isinstance(output.pooler_output, torch.Tensor)
        self._deeper = [torch.cat(list(layer)) for layer in output.get("deepstack_features") or ()]
        """The features that some models add to their first layers' outputs."""

    def inputs(self, start: int, stop: int) -> dict[str, Any]:
        """Return the arguments that give a step the features of the tokens from `start` to `stop`."""
        rows = slice(int((self._positions < start).sum()), int((self._positions < stop).sum()))
        if rows.start == rows.stop:
            return {}
        deeper = {"deepstack_features": [[layer[rows]] for layer in self._deeper]} if self._deeper else {}
        pooled = self.rows[None, rows] if self._is_stacked else [self.rows[rows]]
        return {"mm_encoder_outputs": {"image": self._output_type(pooler_output=pooled, **deeper)}}


def _mismatch(problem: str) -> KVTierError:
    return KVTierError(f"pixel_values does not match input_ids: {problem}. Pass both as the processor returns them.")
