"""Named, weighted reward terms over a group of traces. docs/method.md has the formulas."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rtwi_train.core.errors import InputError
from rtwi_train.core.trace import Trace
from rtwi_train.grading import credit_of
from rtwi_train.rtwi.reliability import ENTROPY_TOKENS, Stages

Term = Callable[[list[Trace]], Sequence[float]]
# From a row of values for each score, and each trace's credit, to a row for each term.
Shaping = Callable[[np.ndarray, np.ndarray], np.ndarray]

DEFAULT_WEIGHTS = {"correctness": 1.0, "mining": 0.1, "reasoning": 0.1, "leap": 0.05, "tool": 0.0}
RANK_MARGIN = 0.1  # scores this far apart count as fully ordered
MAX_ENTROPY = math.log(ENTROPY_TOKENS)


class Scores(NamedTuple):
    """A trace's reliability scores; NaN where it has none."""

    mining: float = math.nan
    reasoning: float = math.nan
    leap: float = math.nan

    @classmethod
    def of(cls, trace: Trace, k: int) -> "Scores":
        if not trace.finished:
            return cls()
        scores = cls(*Stages.of(trace).scores(k))
        return scores if trace.zoomed else cls(reasoning=scores.reasoning)


_LOWEST = Scores(mining=-MAX_ENTROPY, reasoning=-MAX_ENTROPY, leap=0.0)


def _agreement(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Pays a right trace for ranking high in its group, and a wrong one for ranking low."""
    terms = np.zeros_like(scores)
    for term, values in zip(terms, scores, strict=True):
        scored = ~np.isnan(values)
        if (count := scored.sum()) >= 2:
            known, right = values[scored], correct[scored]
            rank = np.clip((known[:, None] - known) / RANK_MARGIN, -1, 1).sum(axis=1) / (count - 1)
            term[scored] = count / len(values) * (right - right.mean()) * rank
    return terms


def _shuffled(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """A control: agreement, after traces that have the same kinds of score have swapped them at random."""
    # Seeded by the scores, so that a resumed run repeats it and the sampler's random numbers are left alone.
    rng = np.random.default_rng(zlib.crc32(np.nan_to_num(scores).tobytes()))
    missing, order = np.isnan(scores).sum(axis=0), np.arange(len(correct))
    for count in np.unique(missing):
        order[missing == count] = rng.permutation(order[missing == count])
    return _agreement(scores[:, order], correct)


def _bonus(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Pays right traces their score, mapped onto 0 to 1."""
    return correct * np.nan_to_num(np.clip((scores - np.array(_LOWEST)[:, None]) / MAX_ENTROPY, 0, 1))


def _none(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    return np.zeros_like(scores)


SHAPINGS: dict[str, Shaping] = {"agreement": _agreement, "bonus": _bonus, "none": _none, "shuffled": _shuffled}


@dataclass(frozen=True)
class Reward:
    weights: Mapping[str, float] = field(default_factory=lambda: DEFAULT_WEIGHTS)  # for every term, by name
    shaping: str = "agreement"
    k: int = 16
    user_terms: Mapping[str, Term] = field(default_factory=dict)
    divide_by_deviation: bool = False

    def terms(self, group: list[Trace]) -> dict[str, np.ndarray]:
        correct = np.array([credit_of(trace) for trace in group], dtype=float)
        scores = np.array([Scores.of(trace, self.k) for trace in group]).T
        return {
            "correctness": correct,
            **dict(zip(Scores._fields, SHAPINGS[self.shaping](scores, correct), strict=True)),
            "tool": correct * [trace.zoomed for trace in group],
            **{name: _run_user_term(name, term, group) for name, term in self.user_terms.items()},
        }

    def assign(self, group: list[Trace], of_functions: Mapping[str, np.ndarray] | None = None) -> None:
        """Fill in each trace's terms, reward and advantage. Reward functions' values are NaN where they do not apply.

        If the judge failed on any trace, none has an advantage: those that needed no judge are a biased sample.
        """
        for trace in group:
            trace.scoring.advantage = 0.0
        if not group or any(credit_of(trace) is None for trace in group):
            return
        terms, scored = {**self.terms(group), **(of_functions or {})}, np.arange(len(group))
        if of_functions and not (self.weights["correctness"] or self.user_terms):
            # As in trl, a trace to which no function applies stays out of its group's mean.
            scored = scored[~np.isnan(list(of_functions.values())).all(axis=0)]
        rewards = np.nansum([self.weights[name] * values[scored] for name, values in terms.items()], axis=0)
        # Equal rewards must give exact zeros, which rounding in the mean would not.
        advantages = rewards - rewards.mean() if len(set(rewards)) > 1 else np.zeros(len(scored))
        if self.divide_by_deviation and len(scored) > 1:
            advantages /= rewards.std(ddof=1) + 1e-4
        for index, reward, advantage in zip(scored, rewards, advantages, strict=True):
            scoring = group[index].scoring
            scoring.rewards = {name: float(row[index]) for name, row in terms.items() if not math.isnan(row[index])}
            scoring.reward, scoring.advantage = float(reward), float(advantage)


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
