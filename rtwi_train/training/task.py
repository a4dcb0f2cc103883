"""What a GRPO run asks and how it pays, checked before any weights load."""

import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import named_functions
from rtwi_train.core.question import Question
from rtwi_train.data import DataSource, Origin, load_questions
from rtwi_train.grading.judge import judge_for
from rtwi_train.rollout.episode import Episode
from rtwi_train.rtwi.rewards import Reward, Term
from rtwi_train.training.preparing import training_questions

Groups = list[list[Episode]]  # one for each question; empty for one that could not be asked


class Task:
    def __init__(self, args: Any, data: DataSource | None, reward_terms: Iterable[str | Term]) -> None:
        self.questions = training_questions(args, data)
        if len(self.questions) < (needed := args.generation_batch_size // args.num_generations):
            raise InputError(
                f"a batch takes {args.generation_batch_size} traces / num_generations {args.num_generations} = "
                f"{needed} questions, and the data has {len(self.questions)}"
            )
        self.origin = Origin.of(args.data if data is None else data, args.columns or ())
        held_out = args.eval_data and load_questions(args.eval_data, args.eval_columns or (), args.skip_bad_rows)
        self.eval_questions: list[Question] = (held_out or [])[: args.eval_limit]
        self.reward = _reward(args, reward_terms)
        self.judge = judge_for(self.questions + self.eval_questions, args.judge_url, args.judge_model, "--judge_")

    def grade(self, groups: Groups) -> Groups:
        if self.judge:
            self.judge.grade(episode.trace for group in groups for episode in group)
        return groups

    def refilled(
        self, groups: Groups, asked: list[Question], sample: Callable[[list[Question]], Groups], rounds: int
    ) -> Groups:
        """Dynamic sampling: groups without an advantage give way to those of other, random questions."""
        groups, seen = list(groups), {question.id for question in asked}
        for _ in range(rounds):
            places = [place for place, group in enumerate(groups) if not has_advantage(group)]
            drawn = random.sample(self.questions, min(len(seen) + len(places), len(self.questions)))
            fresh = [question for question in drawn if question.id not in seen][: len(places)]
            if not fresh:
                break
            seen |= {question.id for question in fresh}
            for place, group in zip(places, filter(has_advantage, sample(fresh)), strict=False):
                groups[place] = group
        return groups


def has_advantage(group: list[Episode]) -> bool:
    return any(episode.trace.advantage for episode in group)


def report_skip(error: InputError) -> None:
    print(f"Skipping {error}", file=sys.stderr)


def _reward(args: Any, given: Iterable[str | Term]) -> Reward:
    terms = named_functions([*(args.reward_terms or []), *given], taken=args.term_weights)
    weights = [1.0] * len(terms) if args.reward_weights is None else args.reward_weights
    if len(weights) != len(terms):
        raise InputError(
            f"reward_weights has {len(weights)} entries for {len(terms)} reward_terms. "
            "The built-in terms have options of their own, such as mining_weight"
        )
    all_weights = {**args.term_weights, **dict(zip(terms, map(float, weights), strict=True))}
    return Reward(all_weights, args.shaping, args.reliability_k, terms, args.scale_rewards == "group")
