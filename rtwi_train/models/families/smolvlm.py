"""SmolVLM. Its chat template has no tools, so a call is one line: the tool's name, then its arguments as JSON."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from transformers import MODEL_MAPPING

from rtwi_train.models.families.base import Call, Family, Message, Schema, fit_grid, message, read_json, system_messages
from rtwi_train.models.segment import Picture

_CALL = re.compile(r'^ *(\w+) (\{["}].*)$', re.MULTILINE)
_BORDER = "<fake_token_around_image>"
_TOOL_HELP = "To call a tool, write a line with its name, a space, and its arguments as a JSON object. The tools:"
_MAX_TILES_A_SIDE = 6  # the tokenizer has names for no more rows and columns


class SmolVLM(Family):
    name = "SmolVLM"
    end_of_turn = "<end_of_utterance>"
    placeholders = ("<image>", "<video>", _BORDER, "<global-img>")
    vision_modules = ("vision_model", "connector")

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        # Imports the language model's class now. One that is first imported under ZeRO-3's loader is left broken.
        MODEL_MAPPING[type(config.text_config)]
        self._unit: int = config.vision_config.patch_size * config.scale_factor
        self._tile: int = config.vision_config.image_size

    def picture(self, image: Image, min_pixels: int, max_pixels: int) -> Picture:
        """A grid of full tiles plus a view of the whole; or, if one tile is enough, a square that may be smaller."""
        columns, rows = (min(n, _MAX_TILES_A_SIDE) for n in fit_grid(image.size, self._tile, min_pixels, max_pixels))
        if columns * rows == 1:
            wanted = math.ceil(math.sqrt(max(image.width * image.height, min_pixels)) / self._unit)
            side = self._unit * max(min(wanted, math.isqrt(max_pixels) // self._unit, self._tile // self._unit), 1)
            grid = ""
        else:
            side = self._tile
            names = ([f"<row_{y + 1}_col_{x + 1}>" for x in range(columns)] for y in range(rows))
            grid = "".join("".join(self._tile_text(name, side) for name in row) + "\n" for row in names) + "\n"
        resized = image.resize((columns * side, rows * side), Resampling.LANCZOS)
        return Picture(resized, grid + self._tile_text("<global-img>", side) + _BORDER)

    def _tile_text(self, name: str, side: int) -> str:
        return _BORDER + name + self.processor.image_token * (side // self._unit) ** 2

    def batches(self, pictures: list[Picture]) -> list[list[Picture]]:
        by_side = defaultdict(list)
        for picture in pictures:
            by_side[self._tile_side(picture)].append(picture)
        return [batch for alike in by_side.values() for batch in Family.batches(self, alike)]

    def encode(self, backbone: Any, pictures: list[Picture]) -> list[tuple[Tensor, ...]]:
        tiles = [self._tiles(picture) for picture in pictures]
        output = backbone.get_image_features(torch.cat(tiles).to(backbone.device)[:, None], return_dict=True)
        encoded = torch.stack(list(output.pooler_output)).split([len(own) for own in tiles])
        return [(own.flatten(0, 1),) for own in encoded]

    def _tile_side(self, picture: Picture) -> int:
        return min(picture.image.width, self._tile)

    def _tiles(self, picture: Picture) -> Tensor:
        size = {"longest_edge": self._tile_side(picture)}
        options = {"do_resize": False, "do_image_splitting": True, "max_image_size": size}
        return self.processor.image_processor([[picture.image]], return_tensors="pt", **options)["pixel_values"][0]

    def read_calls(self, reply: str) -> list[Call]:
        return [Call(match[1], read_json(match[2]), match.span()) for match in _CALL.finditer(reply)]

    @staticmethod
    def write_zooms(boxes: Sequence[Sequence[int]]) -> str:
        return "\n".join(f"image_zoom_in_tool {json.dumps({'bbox_2d': list(box)})}" for box in boxes)

    def write_reply(self, reply: str) -> str:
        return " " + reply

    def _render_prompt(self, system: str, schemas: list[Schema], user: Message) -> str:
        if schemas:
            system = "\n".join([system, _TOOL_HELP, *(json.dumps(schema["function"]) for schema in schemas)]).lstrip()
        return self._render([*system_messages(system), user])

    def _result_messages(self, results: list[Message]) -> list[Message]:
        return [message("user", result) for result in results]
