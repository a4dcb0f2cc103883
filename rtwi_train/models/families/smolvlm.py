"""SmolVLM, which cuts an image into square tiles. Its chat template has no tools, so calls are our one-line ones."""

import math
from collections.abc import Sequence

import torch
from PIL.Image import Image, Resampling, new
from torch import Tensor
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel

from rtwi_train.core.errors import InputError
from rtwi_train.core.settings import Settings
from rtwi_train.models.families.base import FastFamily, Message, Processor, fit_grid, message
from rtwi_train.models.segment import Picture

_BORDER = "<fake_token_around_image>"
_MAX_TILES_A_SIDE = 6  # the tokenizer has names for no more rows and columns


class SmolVLM(FastFamily):
    name = "SmolVLM"
    placeholders = ("<image>", "<video>", _BORDER, "<global-img>")

    def __init__(self, config: PreTrainedConfig, processor: Processor) -> None:
        super().__init__(config, processor)
        # Imports the language model's class now. One that is first imported under ZeRO-3's loader is left broken.
        MODEL_MAPPING[type(config.text_config)]
        self._token_side: int = config.vision_config.patch_size * config.scale_factor  # in pixels
        self._tile: int = config.vision_config.image_size

    def picture(self, image: Image, min_pixels: int, max_pixels: int) -> Picture:
        """A grid of full tiles plus a view of the whole; or, if one tile is enough, a square that may be smaller."""
        columns, rows = (min(n, _MAX_TILES_A_SIDE) for n in fit_grid(image.size, self._tile, min_pixels, max_pixels))
        if columns * rows == 1:
            unit = self._token_side
            wanted = math.ceil(math.sqrt(max(image.width * image.height, min_pixels)) / unit)
            side, grid = unit * max(min(wanted, math.isqrt(max_pixels) // unit, self._tile // unit), 1), ""
        else:
            side = self._tile
            names = ([f"<row_{y + 1}_col_{x + 1}>" for x in range(columns)] for y in range(rows))
            grid = "".join("".join(self._tile_text(name, side) for name in row) + "\n" for row in names) + "\n"
        resized = image.resize((columns * side, rows * side), Resampling.LANCZOS)
        return Picture(resized, grid + self._tile_text("<global-img>", side) + _BORDER)

    def check_plain_pass(self, settings: Settings) -> None:
        limits = (settings.min_pixels, settings.max_pixels), (settings.crop_min_pixels, settings.crop_max_pixels)
        extremes = [new("RGB", (side, side)) for side in (1, self._tile)]
        if len({self.batch_key(self.picture(image, *pixels)) for pixels in limits for image in extremes}) > 1:
            raise InputError(
                "on the plain back end, all of SmolVLM's tiles must have one size. "
                f"Set min_pixels, max_pixels, crop_min_pixels and crop_max_pixels to {self._tile**2} or more"
            )

    def process(self, images: Sequence[Image], **options: object) -> dict[str, Tensor]:
        """`pixel_values` has shape [tiles, 1, channels, side, side]."""
        return {"pixel_values": torch.cat([self._tiles(image) for image in images])[:, None]}

    def batch_key(self, picture: Picture) -> int:
        return min(picture.image.width, self._tile)

    def encode(self, backbone: PreTrainedModel, pictures: list[Picture]) -> list[tuple[Tensor, ...]]:
        tiles = self.process([picture.image for picture in pictures])["pixel_values"].to(backbone.device)
        features = torch.cat(list(backbone.get_image_features(tiles, return_dict=True).pooler_output))
        counts = [picture.placeholder.count(self.image_token) for picture in pictures]
        return [(tokens,) for tokens in features.split(counts)]

    def write_reply(self, reply: str, reasoning: str = "") -> str:
        return " " + super().write_reply(reply, reasoning)

    def _render_results(self, results: list[list[Message]]) -> str:
        return self._after_reply([message("user", *result) for result in results])

    def _tile_text(self, name: str, side: int) -> str:
        return _BORDER + name + self.image_token * (side // self._token_side) ** 2

    def _tiles(self, image: Image) -> Tensor:
        size = {"longest_edge": min(image.width, self._tile)}
        options = {"do_resize": False, "do_image_splitting": True, "max_image_size": size}
        return self.processor.image_processor([[image]], return_tensors="pt", **options)["pixel_values"][0]
