"""The arms: what each changes in the training config."""

from typing import NamedTuple

from rtwi_train.core.errors import InputError
from rtwi_train.rtwi.rewards import DEFAULT_WEIGHTS
from rtwi_train.rtwi.shaping import Scores

COLD_START, BASELINE, UNLABELLED = "cold-start", "none", "unlabelled"

ARMS: dict[str, dict[str, str]] = {
    COLD_START: {},  # is evaluated without training
    BASELINE: {"shaping": "none"},
    "default": {"shaping": "agreement"},
    "zoom": {"shaping": "zoom"},
    "zoom-shuffled": {"shaping": "zoom", "shuffle_reliability": "true"},
    "oracle": {"shaping": "none", "zoom_box_weight": "2"},
    UNLABELLED: {"unlabelled": "true"},
    "unlabelled-majority": {
        **{"unlabelled": "true", "vote_method": "majority"},
        **{"zoom_reasoning_weight": "0", "zoom_leap_weight": "0"},
    },
    "unlabelled-shuffled": {"unlabelled": "true", "shuffle_reliability": "true"},
    **{shaping: {"shaping": shaping} for shaping in ("shuffled", "bonus")},
    **{
        term: {"shaping": "agreement", **{f"{other}_weight": "0" for other in Scores._fields if other != term}}
        for term in Scores._fields
    },
}
# What an arm is compared with, beside plain GRPO.
CONTROLS = {
    "zoom": ["zoom-shuffled", "default"],
    "default": ["shuffled"],
    UNLABELLED: [COLD_START, "unlabelled-majority", "unlabelled-shuffled"],
}
# An arm may change only these, so that every arm has the same model, questions and budget.
OPTIONS = (
    *(f"{term}_weight" for term in DEFAULT_WEIGHTS if term != "correctness"),
    *("reliability_k", "scale_rewards", "beta", "kl_on", "labelled_share", "labelled"),
)


class Arm(NamedTuple):
    arguments: list[str]  # as on the command line of `rtwi train`
    labelled: float  # the share of the rows that keep their answers. Other rows are left out, unless it is unlabelled


def read_arm(arm: str) -> Arm:
    """From `NAME` or `NAME,option=value,...`."""
    name, *changes = arm.split(",")
    if name not in ARMS:
        raise InputError(f"unknown arm {name!r}; choose from {', '.join(ARMS)}")
    if name == COLD_START and changes:
        raise InputError(f"arm {arm!r}: {COLD_START} is not trained, so it takes no options")
    options = dict(ARMS[name])
    for change in changes:
        option, _, value = change.partition("=")
        if option not in OPTIONS or not value:
            raise InputError(f"arm {arm!r}: cannot read {change!r}; write option=value, of {', '.join(OPTIONS)}")
        options[option] = value
    labelled = options.pop("labelled", None)
    share = float(UNLABELLED not in options) if labelled is None else _fraction(arm, labelled)
    return Arm([f"--{option}={value}" for option, value in options.items()], share)


def _fraction(arm: str, text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"arm {arm!r}: labelled must be a fraction between 0 and 1, such as 0.05")


def comparisons(arm: str) -> list[str]:
    """Plain GRPO on the rows whose answers the arm has, or on all if it has none; then its controls."""
    name, comma, changes = arm.partition(",")
    labelled = [change for change in changes.split(",") if change.startswith("labelled=")]
    controls = [other if other == COLD_START else other + comma + changes for other in CONTROLS.get(name, [])]
    return [] if name in (COLD_START, BASELINE) else [",".join([BASELINE, *labelled]), *controls]


def in_order(arms: set[str]) -> list[str]:
    return sorted(arms, key=lambda arm: ([*ARMS].index(arm.partition(",")[0]), arm))
