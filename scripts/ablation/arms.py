"""The arms: what each changes in the training config."""

from rtwi_train.core.errors import InputError
from rtwi_train.rtwi.rewards import Scores

COLD_START, BASELINE, SHAPED, CONTROL = "cold-start", "none", "default", "shuffled"

ARMS: dict[str, dict[str, str]] = {
    COLD_START: {},  # is evaluated without training
    BASELINE: {"shaping": "none"},
    SHAPED: {"shaping": "agreement"},
    CONTROL: {"shaping": "shuffled"},
    "bonus": {"shaping": "bonus"},
    **{
        term: {"shaping": "agreement", **{f"{other}_weight": "0" for other in Scores._fields if other != term}}
        for term in Scores._fields
    },
}
# An arm may change only these, so that every arm has the same model, data and budget.
REWARD_OPTIONS = (*(f"{term}_weight" for term in (*Scores._fields, "tool")), "reliability_k", "scale_rewards")


def arm_arguments(arm: str) -> list[str]:
    """The command-line overrides of `NAME` or `NAME,option=value,...`."""
    name, *changes = arm.split(",")
    if name not in ARMS:
        raise InputError(f"unknown arm {name!r}; choose from {', '.join(ARMS)}")
    if name == COLD_START and changes:
        raise InputError(f"arm {arm!r}: {COLD_START} is not trained, so it takes no options")
    options = dict(ARMS[name])
    for change in changes:
        option, _, value = change.partition("=")
        if option not in REWARD_OPTIONS or not value:
            raise InputError(f"arm {arm!r}: cannot read {change!r}; write option=value, of {', '.join(REWARD_OPTIONS)}")
        options[option] = value
    return [f"--{option}={value}" for option, value in options.items()]


def in_order(arms: set[str]) -> list[str]:
    return sorted(arms, key=lambda arm: ([*ARMS].index(arm.partition(",")[0]), arm))
