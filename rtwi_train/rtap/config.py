from dataclasses import dataclass

from rtwi_train.core.errors import InputError
from rtwi_train.training.config import RTWIConfig, option

CONFIDENCES = GENERATOR, RELIABILITY = "generator", "reliability"
TERMS = ("confidence_rise", "final_confidence", "format", "length")


@dataclass
class RTAPConfig(RTWIConfig):
    confidence: str = option(GENERATOR, "What rates a cycle: a trained generator, or RTWI's reliability.")
    confidence_threshold: float = option(0.55, "The last cycle's confidence earns a reward from here up.")
    confidence_rise_weight: float = option(1.0, "Of the share of cycles at which confidence rises.")
    final_confidence_weight: float = option(1.0, "Of being right with confidence.")
    format_weight: float = option(1.0, "Of giving an answer in every cycle, without a failed call.")
    length_weight: float = option(1.0, "Of minus the sampled tokens' share of max_completion_length.")
    confidence_pretraining_steps: int = option(100, "Batches that the generator learns from before the policy does.")
    confidence_samples: int = option(128, "Responses to each question of those batches.")
    confidence_learning_rate: float = option(1e-4, "The generator's.")
    confidence_lora_r: int = option(16, "The rank of the generator's own adapter on the base model.")
    # Defaults that differ from RTWIConfig's.
    max_cycles: int | None = option(4, "The depth T: think-answer cycles in a trace.")
    shaping: str = option("none", "RTWI's shaping, on top of R-TAP's rewards.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("confidence", CONFIDENCES)
        self._check_positive("confidence_samples", "confidence_lora_r")
        if not (0 < self.confidence_threshold < 1 and self.confidence_pretraining_steps >= 0):
            raise InputError("confidence_threshold must be between 0 and 1, and confidence_pretraining_steps from 0")
        if (self.min_cycles or 1) > 1:
            raise InputError("min_cycles is for evaluation: under R-TAP the model decides when to stop")

    @property
    def term_weights(self) -> dict[str, float]:
        return super().term_weights | {name: getattr(self, f"{name}_weight") for name in TERMS}
