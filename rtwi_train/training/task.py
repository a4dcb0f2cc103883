"""What a GRPO run asks and how it pays, checked before any weights load."""

import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate, product

from transformers import TrainerState

from rtwi_train.backends import ranks
from rtwi_train.backends.sampling import MEASURES
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import refuse_unused
from rtwi_train.core.plugins import Function, named_functions
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace
from rtwi_train.data import DataSource, Origin, load_questions
from rtwi_train.grading.graders import grader_for
from rtwi_train.grading.judge import NO_JUDGE, judge_for
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode, Group
from rtwi_train.rollout.sampler import Sampler, paper_sampling
from rtwi_train.rtwi.rewards import DEFAULT_WEIGHTS, LABELLED_TERMS, Reward, Term
from rtwi_train.training.config import RTWIConfig, weight_options
from rtwi_train.training.preparing import training_questions
from rtwi_train.training.reward_funcs import RewardFuncs


class Task:
    def __init__(
        self,
        args: RTWIConfig,
        data: DataSource | None,
        reward_terms: Iterable[str | Term],
        reward_funcs: Iterable[str | Function] = (),
        model: str | None = None,
    ) -> None:
        self._args, self.questions = args, training_questions(args, data)
        if len(self.questions) < (needed := args.generation_batch_size // args.num_generations):
            raise InputError(
                f"a batch takes {args.generation_batch_size} traces / num_generations {args.num_generations} = "
                f"{needed} questions, and the data has {len(self.questions)}"
            )
        self.origin = Origin.of(args.data if data is None else data, args.columns or ())
        held_out = args.eval_data and load_questions(args.eval_data, args.eval_columns or (), args.skip_bad_rows)
        self.eval_questions: list[Question] = (held_out or [])[: args.eval_limit]
        terms = named_functions([*(args.reward_terms or []), *reward_terms], taken=args.term_weights)
        funcs = [*(args.reward_funcs or []), *reward_funcs]
        self.reward_funcs = RewardFuncs(funcs, [*args.term_weights, *terms], self.questions)
        weights = _weights(args, [*self.reward_funcs.functions, *terms])
        scaled, of_votes = args.scale_rewards == "group", (args.vote_method, args.shuffle_reliability)
        self.reward = Reward(weights, str(args.shaping), args.reliability_k, terms, scaled, *of_votes)
        self._labelled = [question for question in self.questions if question.answer]
        self._unlabelled = [question for question in self.questions if not question.answer]
        self._check_rows()
        asked = self._labelled + self.eval_questions
        self.grader = grader_for(args.grader, [args.adapter or model or args.model_name_or_path], args.judge_url)
        if self.grader:
            self.grader.check(asked)
        self.judge = judge_for(asked, NO_JUDGE if self.grader else args.judge_url, args.judge_model, "--judge_")

    def _check_rows(self) -> None:
        args, count = self._args, len(self._unlabelled)
        if args.unlabelled and not count:
            raise InputError("unlabelled is set, but every row of the data has an answer")
        if args.unlabelled and ranks.rank() == 0:
            print(f"{count:,} of {len(self.questions):,} rows have no answer.", file=sys.stderr)
        if not self._labelled:
            for_answers = [
                "labelled_share",
                *["shaping"] * (args.shaping != "zoom"),
                *weight_options(LABELLED_TERMS),
            ]
            refuse_unused(args, for_answers, "rows with an answer")
            if mapped := [pair for pair in args.columns or () if pair.strip().lower().startswith("answer")]:
                raise InputError(f"columns has {mapped[0]}, but no row has an answer there")
            if not self.eval_questions and args.judge_url != NO_JUDGE:
                refuse_unused(args, ["judge_url"], "rows with an answer, or eval_data")
        if not any(question.boxes for question in self.questions):
            refuse_unused(args, ["zoom_box_weight"], "rows with boxes")

    def mix(self, questions: list[Question], step: int) -> list[Question]:
        """Where few rows have answers, they take the place of others, until they are `labelled_share` of a batch."""
        share = len(self._labelled) / len(self.questions)
        if not 0 < share < self._args.labelled_share:
            return questions
        rng, chance = random.Random(f"{self._args.seed} {step} {questions[0].id}"), self._args.labelled_share - share
        places = [at for at, item in enumerate(questions) if not item.answer and rng.random() * (1 - share) < chance]
        mixed, taken = list(questions), {question.id for question in questions}
        drawn = rng.sample(self._labelled, min(len(questions), len(self._labelled)))
        for place, question in zip(places, (item for item in drawn if item.id not in taken), strict=False):
            mixed[place] = question
        return mixed

    def fit_to_tools(self, environment: Environment) -> None:
        """As in trl, a tool class's `get_reward` is one more reward function, of weight 1."""
        if self._args.unlabelled and not (environment.toolbox.schemas or self.reward.weights.keys() - DEFAULT_WEIGHTS):
            raise InputError("unlabelled pays only the turns that call a tool, and this run has no tools")
        if (pool := environment.toolbox.pool) and pool.has_reward:
            if pool.name in self.reward.weights:
                raise InputError(f"the tools' class {pool.name} has the name of a reward; rename one of them")
            self.reward_funcs.functions[pool.name] = pool.rewards
            self.reward = replace(self.reward, weights={**self.reward.weights, pool.name: 1.0})

    def grade(self, groups: list[Group]) -> None:
        """Ask the grader, or else the judge about what rules cannot grade."""
        if grader := self.grader or self.judge:
            grader.grade(episode.trace for group in groups for episode in group if episode.trace.ground_truth)

    def pay(self, groups: list[Group], reward: Reward, environment: Environment, state: TrainerState) -> None:
        """Give each graded trace its reward and its advantage."""
        values = self.reward_funcs([episode for group in groups for episode in group], environment, state)
        for group, end in zip(groups, accumulate(map(len, groups)), strict=True):
            of_group = {name: of_all[end - len(group) : end] for name, of_all in values.items()}
            reward.assign([episode.trace for episode in group], of_group)

    def try_rewards(self, episode: Episode, environment: Environment) -> str:
        """For a dry run: calls the grader and every reward on a group of copies of a scripted episode."""
        trace = episode.trace
        for name in MEASURES:  # no model has measured its tokens
            setattr(trace, name, [0.0] * len(trace.token_ids))
        self.grade([[episode]])
        self.pay([[episode] * self._args.num_generations], self.reward, environment, TrainerState(max_steps=1))
        names = [
            "correctness" if trace.ground_truth else "zoom_vote",
            *self.reward_funcs.functions,
            *self.reward.user_terms,
        ]
        return "The scripted trace's rewards: " + ", ".join(
            f"{name} {(trace.rewards or {}).get(name)}" for name in names
        )

    def refill(
        self, groups: list[Group], asked: list[Question], roll_out: Callable[[list[Question]], list[Group]]
    ) -> list[Group]:
        """Dynamic sampling: groups without an advantage give way to those of random questions of their kind."""
        groups, seen = list(groups), {question.id for question in asked}
        for _, pool in product(range(self._args.max_refills), filter(None, (self._labelled, self._unlabelled))):
            alike = [place for place, question in enumerate(asked) if bool(question.answer) == bool(pool[0].answer)]
            places = [place for place in alike if not _has_advantage(groups[place])]
            drawn = random.sample(pool, min(len(seen) + len(places), len(pool)))
            if fresh := [question for question in drawn if question.id not in seen][: len(places)]:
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
    """Where the answer is known, the small differences between zooms do not count."""
    traces = (episode.trace for episode in group)
    return any(trace.advantage if trace.ground_truth else any(trace.turn_advantages) for trace in traces)


def report_skip(error: InputError) -> None:
    print(f"Skipping {error}", file=sys.stderr)


def _weights(args: RTWIConfig, names: list[str]) -> dict[str, float]:
    """Those of the built-in terms, and of the user's rewards of these names."""
    weights = [1.0] * len(names) if args.reward_weights is None else args.reward_weights
    if len(weights) != len(names):
        raise InputError(
            f"reward_weights has {len(weights)} entries for {len(names)} reward_terms and reward_funcs. "
            "The built-in terms have options of their own, such as mining_weight"
        )
    return {**args.term_weights, **dict(zip(names, map(float, weights), strict=True))}
