"""What a GRPO run asks and how it pays, checked before any weights load."""

import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

from rtwi_train.backends import ranks
from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import named_functions
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace
from rtwi_train.data import DataSource, Origin, load_questions
from rtwi_train.grading.judge import judge_for
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Group
from rtwi_train.rollout.sampler import Sampler, paper_sampling
from rtwi_train.rtwi.rewards import Reward, Term
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.preparing import training_questions


class Task:
    def __init__(self, args: RTWIConfig, data: DataSource | None, reward_terms: Iterable[str | Term]) -> None:
        self._args, self.questions = args, training_questions(args, data)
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

    def grade(self, groups: list[Group]) -> None:
        """Ask the judge about what rules cannot grade."""
        if self.judge:
            self.judge.grade(episode.trace for group in groups for episode in group)

    def refill(
        self, groups: list[Group], asked: list[Question], roll_out: Callable[[list[Question]], list[Group]]
    ) -> list[Group]:
        """Dynamic sampling: groups without an advantage give way to those of other, random questions."""
        groups, seen = list(groups), {question.id for question in asked}
        for _ in range(self._args.max_refills):
            places = [place for place, group in enumerate(groups) if not _has_advantage(group)]
            drawn = random.sample(self.questions, min(len(seen) + len(places), len(self.questions)))
            fresh = [question for question in drawn if question.id not in seen][: len(places)]
            if not fresh:
                break
            seen |= {question.id for question in fresh}
            for place, group in zip(places, filter(_has_advantage, roll_out(fresh)), strict=False):
                groups[place] = group
        return groups

    def sample_held_out(self, sampler: Sampler, environment: Environment) -> list[list[Trace]]:
        """This rank's share of `eval_data`, sampled as `rtwi eval` does, and graded."""
        sampler = replace(sampler, environment=environment, sampling=paper_sampling(environment.family))
        questions, groups = self.eval_questions[ranks.rank() :: ranks.count()], []
        for group in sampler.sample(questions, self._args.eval_budget, skip=report_skip):
            self.grade([group])
            groups.append([episode.trace for episode in group])  # an episode would hold its images' features
        return groups


def _has_advantage(group: Group) -> bool:
    return any(episode.trace.advantage for episode in group)


def report_skip(error: InputError) -> None:
    print(f"Skipping {error}", file=sys.stderr)


def _reward(args: RTWIConfig, given: Iterable[str | Term]) -> Reward:
    terms = named_functions([*(args.reward_terms or []), *given], taken=args.term_weights)
    weights = [1.0] * len(terms) if args.reward_weights is None else args.reward_weights
    if len(weights) != len(terms):
        raise InputError(
            f"reward_weights has {len(weights)} entries for {len(terms)} reward_terms. "
            "The built-in terms have options of their own, such as mining_weight"
        )
    all_weights = {**args.term_weights, **dict(zip(terms, map(float, weights), strict=True))}
    return Reward(all_weights, args.shaping, args.reliability_k, terms, args.scale_rewards == "group")
