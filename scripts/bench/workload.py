"""What both sides are given: a model, images, and the turns that they are made to draw."""

import json
import math
import random
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import NormalDist
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, Qwen3_5Config, Qwen3VLConfig
from trl.chat_template_utils import qwen3_5_nothink_chat_template

from rtwi_train.backends.sampling import Sample
from rtwi_train.core.question import Question
from rtwi_train.core.settings import SYSTEM_PROMPT, Settings, overridden
from rtwi_train.demo.tiny import tiny_qwen3_vl
from rtwi_train.models.families.base import Family
from rtwi_train.models.families.qwen import Qwen3VL
from rtwi_train.models.families.qwen35 import Qwen35
from rtwi_train.models.loading import has_fast_bfloat16, load_family
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.tools import Toolbox

_TEXT = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_VISION = "hidden_size", "intermediate_size", "depth", "num_heads", "deepstack_visual_indexes"
SHAPES: dict[str, Any] = {  # of Qwen3-VL: text, vision, vocabulary
    "tiny": ((256, 768, 4, 4, 2, 64), (128, 512, 4, 4, [1, 2]), 2048),
    "deep": ((512, 1536, 28, 4, 2, 128), (256, 1024, 24, 4, [5, 11, 17]), 2048),  # 2b at a quarter of its width
    "2b": ((2048, 6144, 28, 16, 8, 128), (1024, 4096, 24, 16, [5, 11, 17]), 151_936),
    "8b": ((4096, 12288, 36, 32, 8, 128), (1152, 4304, 27, 16, [8, 16, 24]), 151_936),
}
SHAPES["tiny-qwen3.5"] = SHAPES["tiny"]  # three of its four layers are recurrent, with heads of the real size
QUESTION = "What is in the corner?"
WARM_UP_SIDE = 64


def dtype_name() -> str:
    return "bfloat16" if has_fast_bfloat16() else "float32"


def save_random_model(shape: str, folder: Path) -> None:
    text, vision, vocabulary = SHAPES[shape]
    family = Qwen35 if shape.endswith("qwen3.5") else Qwen3VL
    call = family.write_zooms([[0, 0, 500, 500]]).removeprefix("<tool_call>").removesuffix("</tool_call>")
    like, processor = tiny_qwen3_vl([call, SYSTEM_PROMPT, QUESTION, json.dumps(Toolbox().schemas)])
    config = like.config.to_dict()
    sections = [text[-1] * share // 32 for share in (6, 5, 5)]
    config["text_config"] |= {**dict(zip(_TEXT, text, strict=True)), "vocab_size": vocabulary}
    config["text_config"]["rope_parameters"] |= {"mrope_section": sections, "rope_theta": 5e6}
    config["vision_config"] |= {**dict(zip(_VISION, vision, strict=True)), "out_hidden_size": text[0]}
    if family is Qwen35:
        processor.chat_template = qwen3_5_nothink_chat_template
    typed = _as_qwen35(config) if family is Qwen35 else Qwen3VLConfig.from_dict(config)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForImageTextToText.from_config(typed, dtype=dtype_name())
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _as_qwen35(config: dict[str, Any]) -> Qwen3_5Config:
    """From a Qwen3-VL's config. As in Qwen3.5, a quarter of each head is rotated."""
    text, vision = config.pop("text_config"), config.pop("vision_config")
    del config["model_type"], text["model_type"], vision["model_type"]
    vision["deepstack_visual_indexes"] = []
    heads, sections = text["hidden_size"] // 128, [text["head_dim"] * share // 64 for share in (3, 3, 2)]
    text |= {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
    text["rope_parameters"] |= {"mrope_section": sections, "partial_rotary_factor": 0.25}
    return Qwen3_5Config(text_config=text, vision_config=vision, **config)


@dataclass
class Workload:
    """The first batch warms up; on a CPU, with small images and short turns. Every question has an image of its own."""

    model: str
    folder: Path
    side: int
    source_side: int
    image: Path | None
    crop: int
    group_size: int
    questions: int  # a batch, on each rank
    turns: int
    turn_tokens: int
    uneven: bool
    long_tail: bool
    repeats: int
    ranks: int
    beta: float
    iterations: int
    train_vision: bool
    checkpointing: bool

    def __getstate__(self) -> dict[str, object]:
        """Each process loads the family for itself."""
        return {name: value for name, value in vars(self).items() if name != "family"}

    @property
    def batch(self) -> int:
        return self.questions * self.ranks

    @cached_property
    def family(self) -> Family:
        return load_family(self.model)

    @property
    def settings(self) -> Settings:
        pixels = {
            "min_pixels": getattr(self.family.config.vision_config, "image_size", 1) ** 2,  # trl's SmolVLM fills a tile
            "max_pixels": self.side**2,
            "crop_min_pixels": self.crop**2,
            "crop_max_pixels": self.crop**2,
        }
        limits = {"max_turns": self.turns, "max_turn_tokens": 10**5, "max_completion_length": 10**5}
        return overridden(Settings(SYSTEM_PROMPT, isinstance(self.family, Qwen3VL)), pixels | limits)

    @property
    def environment(self) -> Environment:
        return Environment(self.family, self.settings, Toolbox())

    def asked(self) -> list[Question]:
        """With a batch to spare, which a data loader fetches ahead."""
        numbers = range(self.batch * (self.repeats + 2))
        return [Question(str(n), self.folder / f"{n}.jpg", QUESTION, "A", boxes=[[0, 0, 48, 48]]) for n in numbers]

    def _is_small(self, number: int) -> bool:
        return number < self.batch and not torch.cuda.is_available()

    def save_images(self) -> None:
        for number, question in enumerate(self.asked()):
            side = WARM_UP_SIDE if self._is_small(number) else self.source_side
            if self.image:
                image = ImageOps.contain(Image.open(self.image).convert("RGB"), (side, side)).rotate(number)
            else:
                noise = np.random.default_rng(number).integers(0, 256, (side // 8, side // 8, 3), dtype=np.uint8)
                image = Image.fromarray(noise).resize((side, side), Image.Resampling.BICUBIC)
            image.save(str(question.image), quality=90)

    def script(self, number: int, idx: int) -> list[list[int]]:
        """A trace's turns. Every trace has crops of its own, and every other one is right."""
        family, rng, warming = self.family, random.Random(f"{number}/{idx}"), self._is_small(number)
        letters = [token for letter in ascii_lowercase for token in family.tokens.text(letter, ())]
        corners = [[rng.randrange(700), rng.randrange(700)] for _ in range(self.turns - 1)]
        replies = [
            *(family.write_zooms([[x, y, x + 300, y + 300]]) for x, y in corners),
            family.write_answer("AB"[idx % 2]),
        ]
        turns = []
        for reply in replies[-1:] if warming and self.turns > 2 else replies:
            ending = [*family.tokens.text("\n" + reply, family.markup), family.end_of_turn_id]
            length = self.turn_length(number, idx, rng)
            turns.append(rng.choices(letters, k=0 if warming else max(length - len(ending), 0)) + ending)
        return turns

    def turn_length(self, number: int, idx: int, rng: random.Random) -> int:
        """A long tail is log-normal with sigma 1. A batch's traces take its quantiles, so all batches are alike."""
        if self.long_tail:
            quantile = (idx * self.batch + number % self.batch + 0.5) / (self.group_size * self.batch)
            return round(self.turn_tokens * math.exp(NormalDist().inv_cdf(quantile)))
        return rng.randint(self.turn_tokens // 10, self.turn_tokens) if self.uneven else self.turn_tokens

    @property
    def sampled_tokens(self) -> float:
        """In a timed batch, on average."""
        traces = product(range(self.batch, self.batch * (self.repeats + 1)), range(self.group_size))
        return sum(len(turn) for trace in traces for turn in self.script(*trace)) / self.repeats

    @property
    def longest_trace(self) -> int:
        """Its tokens with the prompt's, and a few to spare."""
        episodes = (episode for number in range(self.batch * (self.repeats + 1)) for episode in self.episodes(number))
        return max(len(episode.whole) for episode in episodes) + 64

    def begin(self, question: Question) -> list[Episode]:
        prompt = self.environment.prompt(question)
        return [Episode(prompt, idx) for idx in range(self.group_size)]

    def episodes(self, number: int) -> list[Episode]:
        episodes = self.begin(self.asked()[number])
        for episode in episodes:
            for turn in self.script(number, episode.trace.idx):
                episode.take_turn(Sample(turn))
        return episodes
