"""What all arms share: a cold start, a training config and a test."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablation.arms import BASELINE, UNLABELLED, read_arm
from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.data import load_questions
from rtwi_train.data.fingerprints import model_identity, questions_digest, weights_digest
from rtwi_train.demo.toy import Toy
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.parsing import parse_config

# Chosen with plain GRPO alone, on seeds 100 and 101, for it to end between 60% and 90% on average.
TASKS = {
    "signs": Toy("signs", cold_start_steps=400, grpo_steps=100),
    # From some seeds, so short a cold start never learns to read two digits. This one does.
    "pairs": Toy("pairs", 450, grpo_steps=70, cold_start_level="medium", learning_rate=1.5e-3, cold_start_seed=101),
    # Without stray zooms in its cold start, the tiny model is as sure of a blank crop as of a digit.
    "choice": Toy("choice", 400, grpo_steps=100, stray_share=0.15),
    "choice2": Toy("choice", 400, grpo_steps=60, stray_share=0.15, options="answers=2"),
}
TEST_QUESTIONS = 300
SET_FOR_EACH_RUN = ("seed", "output_dir", "shaping", "resume_from_checkpoint")


@dataclass(frozen=True)
class Experiment:
    """A built-in task makes its cold start, and has scenes for each seed. A config file names its own."""

    out: Path
    source: Toy | Path
    test_data: str | None = None
    budget: int = 16
    overrides: Sequence[str] = ()  # as on the command line of `rtwi train`

    def __post_init__(self) -> None:
        if isinstance(self.source, Path) and not self.test_data:
            raise InputError("a config needs --test-data: the questions on which the arms are compared")
        for argument in self.overrides:
            if argument.partition("=")[0].removeprefix("--").replace("-", "_") in SET_FOR_EACH_RUN:
                raise InputError(f"{argument} is set for each run; use --arms, --seeds and --out")

    def seed_folder(self, seed: int) -> Path:
        return self.out / f"seed-{seed}"

    def toy_model(self, seed: int) -> Path:
        shared = isinstance(self.source, Toy) and self.source.cold_start_seed is not None
        return (self.out if shared else self.seed_folder(seed)) / "model"

    def config(self, arm: str, seed: int, output_dir: Path, resume: bool = False) -> RTWIConfig:
        if isinstance(self.source, Toy):
            options = self.source.grpo_options(self.toy_model(seed).resolve(), seed)
            options |= {"save_strategy": "steps", "save_steps": 10} if UNLABELLED in arm else {}  # for the guard
            shared = [f"--{name}={value}" for name, value in options.items()]
        else:
            shared = ["--config", str(self.source)]
        own = [f"--seed={seed}", f"--output_dir={output_dir}", f"--resume_from_checkpoint={'latest' * resume}"]
        return parse_config(RTWIConfig, [*shared, *self.overrides, *read_arm(arm).arguments, *own], "ablate.py")

    def checked_config(self, arm: str) -> RTWIConfig:
        """For a folder that no run uses, so that it can be read whatever has been trained."""
        return self.config(arm, 0, self.out / "unused")

    def test_source(self, seed: int) -> str:
        if isinstance(self.source, Toy) and not self.test_data:
            return self.source.test_data(TEST_QUESTIONS, seed)
        return str(self.test_data)

    def describe(self) -> dict[str, Any]:
        """Everything that must stay the same for runs to be compared. Reading it also checks the data."""
        config = self.checked_config(BASELINE)
        if not config.data or not (config.model_name_or_path or config.adapter):
            raise InputError(f"{self.source} must set `data`, and `model_name_or_path` or `adapter`")
        if config.world_size > 1:
            raise InputError("an ablation runs in one process; to use several devices, give each its own --seeds")
        toy = self.source if isinstance(self.source, Toy) else None
        sources = {} if toy else {"model": config.model_name_or_path, "adapter": config.adapter}
        named = {role: name for role, name in sources.items() if name}
        return {
            "cold start": [toy.cold_start_level, toy.cold_start_steps]
            if toy
            else [*map(weights_digest, named.values())],
            **{f"{role} {key}": value for role, name in named.items() for key, value in model_identity(name).items()},
            "training questions": questions_digest(questions_for(config, config.data)),
            "test questions": questions_digest(questions_for(config, self.test_source(0))),
            "budget": self.budget,
            **{name: value for name, value in config.to_dict().items() if name not in (*SET_FOR_EACH_RUN, "run_name")},
            **{"lora_r": config.lora_r or 16, "lora_alpha": config.lora_alpha or 32},  # unset is the same as these
        }


def questions_for(config: RTWIConfig, source: str | list[str]) -> list[Question]:
    return load_questions(source, config.columns or (), config.skip_bad_rows)
