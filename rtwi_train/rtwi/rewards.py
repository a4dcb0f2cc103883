"""Named, weighted reward terms over a group of traces, and each turn's advantage. docs/method.md has the formulas."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rtwi_train.core.errors import InputError
from rtwi_train.core.trace import Trace
from rtwi_train.grading import credit_of
from rtwi_train.rtwi.boxes import share_held
from rtwi_train.rtwi.shaping import TRACE_SHAPINGS, Scores
from rtwi_train.rtwi.zoom_terms import Evidence

Term = Callable[[list[Trace]], Sequence[float]]

SHAPINGS = ("zoom", *TRACE_SHAPINGS, "none")
# These pay only the turns that call a tool. Every other term pays the whole trace.
ZOOM_WEIGHTS = {"zoom_value": 2.0, "zoom_vote": 1.0, "zoom_reasoning": 1.0, "zoom_leap": 0.25, "zoom_box": 0.0}
DEFAULT_WEIGHTS = {"correctness": 1.0, "mining": 0.1, "reasoning": 0.1, "leap": 0.05, "tool": 0.0, **ZOOM_WEIGHTS}
LABELLED_TERMS = ("correctness", *Scores._fields, "tool", "zoom_value")
UNLABELLED_TERMS = ("zoom_vote", "zoom_reasoning", "zoom_leap")


@dataclass(frozen=True)
class Reward:
    weights: Mapping[str, float] = field(default_factory=lambda: DEFAULT_WEIGHTS)  # for every term, by name
    shaping: str = "agreement"
    k: int = 16
    user_terms: Mapping[str, Term] = field(default_factory=dict)
    divide_by_deviation: bool = False
    vote_method: str = "rtwi"
    shuffle_reliability: bool = False
    slope: float = 0.0  # of correctness on the rank of reasoning reliability, in earlier batches

    def terms(self, group: list[Trace]) -> dict[str, np.ndarray]:
        """Each term that applies to the group, before its weight. Also fills in the scores that they are made from."""
        terms = self._without_answer(group) if group[0].ground_truth is None else self._with_answer(group)
        if self.weights.get("zoom_box") and group[0].gold_boxes:
            terms["zoom_box"] = np.array([share_held(trace) for trace in group])
        return terms | {name: _run_user_term(name, term, group) for name, term in self.user_terms.items()}

    def assign(self, group: list[Trace], of_functions: Mapping[str, np.ndarray] | None = None) -> None:
        """Fill in each trace's terms, rewards and advantages. Functions' values are NaN where they do not apply.

        If the judge failed on any trace, none has an advantage: those that needed no judge are a biased sample.
        """
        for trace in group:
            trace.scoring.advantage = 0.0
        if not group or any(trace.verdict == "failed" for trace in group):
            return
        terms, scored = {**self.terms(group), **(of_functions or {})}, np.arange(len(group))
        if of_functions and group[0].ground_truth and not (self.weights["correctness"] or self.user_terms):
            # As in trl, a trace to which no function applies stays out of its group's mean.
            scored = scored[~np.isnan(list(of_functions.values())).all(axis=0)]
        terms = {name: values[scored] for name, values in terms.items()}
        zoom_weights = {name: self.weights[name] for name in terms}
        weights = {name: weight for name, weight in zoom_weights.items() if name not in ZOOM_WEIGHTS}
        rewards, zoom_rewards = (
            np.nansum([np.zeros(len(scored)), *(weight * terms[name] for name, weight in chosen.items())], axis=0)
            for chosen in (weights, zoom_weights)
        )
        advantages = self._advantages(rewards, rewards)
        # Scaling by its own deviation would make zoom_value as strong in a unanimous group, whatever its slope.
        zoom_advantages = self._advantages(zoom_rewards, rewards if group[0].ground_truth else zoom_rewards)
        for row, index in enumerate(scored.tolist()):
            scoring = group[index].scoring
            scoring.rewards = _known({name: values[row] for name, values in terms.items()})
            scoring.weights, scoring.reward, scoring.advantage = weights, float(rewards[row]), advantages[row]
            if zoom_weights != weights:
                scoring.zoom_weights, scoring.zoom_reward = zoom_weights, float(zoom_rewards[row])
                scoring.zoom_advantage = zoom_advantages[row]

    def _with_answer(self, group: list[Trace]) -> dict[str, np.ndarray]:
        correct = np.array([credit_of(trace) for trace in group], dtype=float)
        terms = {"correctness": correct}
        if self.shaping == "zoom":
            terms["zoom_value"] = self.slope * self._evidence(group).reasoning_ranks()
        elif shape := TRACE_SHAPINGS.get(self.shaping):
            _keep_scores(group, scores := [Scores.of(trace, self.k) for trace in group])
            terms |= dict(zip(Scores._fields, shape(np.array(scores).T, correct), strict=True))
        return terms | {"tool": correct * [trace.zoomed for trace in group]}

    def _without_answer(self, group: list[Trace]) -> dict[str, np.ndarray]:
        """No term here pays the answer, or the model would learn to agree with itself and to feign certainty."""
        evidence = self._evidence(group)
        return {
            "zoom_vote": evidence.winner(self.vote_method)[1],
            "zoom_reasoning": evidence.reasoning_ranks(),
            "zoom_leap": evidence.leap_ranks(),
        }

    def _evidence(self, group: list[Trace]) -> Evidence:
        _keep_scores(group, (evidence := Evidence(group, self.shuffle_reliability)).scores())
        return evidence

    def _advantages(self, rewards: np.ndarray, yardstick: np.ndarray) -> list[float]:
        """If they are scaled, it is by the deviation of `yardstick`."""
        # Equal rewards must give exact zeros, which rounding in the mean would not.
        advantages = rewards - rewards.mean() if len(set(rewards)) > 1 else np.zeros(len(rewards))
        if self.divide_by_deviation and len(set(yardstick)) > 1:
            advantages /= yardstick.std(ddof=1) + 1e-4
        return advantages.tolist()


def _keep_scores(group: list[Trace], scores: Sequence[tuple[float, float, float]]) -> None:
    for trace, of_trace in zip(group, scores, strict=True):
        trace.scoring.scores = _known(Scores(*of_trace)._asdict())


def _known(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if not math.isnan(value)}


def _run_user_term(name: str, term: Term, group: list[Trace]) -> np.ndarray:
    try:
        values = np.array(term(group), dtype=float)
    except Exception as error:
        raise RuntimeError(f"reward term {name} failed on question {group[0].qid!r}: {error!r}") from error
    if values.shape != (len(group),) or not np.isfinite(values).all():
        raise InputError(
            f"reward term {name} must return one finite number for each of the {len(group)} traces; "
            f"for question {group[0].qid!r} it returned {values.tolist()}"
        )
    return values
