from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from rtwi_train.core.errors import InputError
from rtwi_train.core.options import option, refuse_unused
from rtwi_train.rtwi.rewards import SHAPINGS
from rtwi_train.training.config import RTWIConfig

CONFIDENCES = GENERATOR, RELIABILITY = "generator", "reliability"
TERMS = ("confidence_rise", "final_confidence", "format", "length")
Threshold = Annotated[float, Field(gt=0, lt=1)]


@dataclass
class RTAPConfig(RTWIConfig):
    """The options of `RTAPTrainer`."""

    MAIN: ClassVar = (*RTWIConfig.MAIN, "max_cycles", "confidence")

    confidence: str = option(GENERATOR, "What rates a cycle.", choices=CONFIDENCES)
    confidence_threshold: Threshold = option(0.55, "The last cycle's confidence earns a reward from here up.")
    confidence_rise_weight: float = option(1.0, "The weight of the share of cycles at which confidence rises.")
    final_confidence_weight: float = option(1.0, "The reward for a right answer given with confidence.")
    format_weight: float = option(1.0, "The reward for an answer in every cycle, without a failed call.")
    length_weight: float = option(1.0, "The penalty for sampling all of max_completion_length.")
    confidence_pretraining_steps: NonNegativeInt = option(100, "Batches that the generator learns before the policy.")
    confidence_samples: PositiveInt = option(128, "Responses to each question of those batches.")
    confidence_learning_rate: NonNegativeFloat = option(1e-4, "The generator's learning rate.")
    confidence_lora_r: PositiveInt = option(16, "The rank of the generator's own adapter on the base model.")
    # Defaults that differ from RTWIConfig's.
    max_cycles: PositiveInt | None = option(4, "The depth T: think-answer cycles in a trace.")
    shaping: str = option("none", "RTWI's shaping, on top of R-TAP's rewards.", choices=SHAPINGS)

    @property
    def term_weights(self) -> dict[str, float]:
        return super().term_weights | {name: getattr(self, f"{name}_weight") for name in TERMS}

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if (self.min_cycles or 1) > 1:
            raise InputError("min_cycles is for evaluation: under R-TAP the model decides when to stop")
        if self.unlabelled:
            raise InputError("R-TAP cuts a trace after its first right cycle, so it cannot go with unlabelled")
        if self.confidence != GENERATOR:
            names = [f"confidence_{name}" for name in ("pretraining_steps", "samples", "learning_rate", "lora_r")]
            refuse_unused(self, names, "confidence: generator")
