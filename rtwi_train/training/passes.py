"""Turning a rewarded batch into forward and backward passes, whose weighted losses add up to trl's on the batch."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend
from rtwi_train.backends.sampling import Sample
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode, Group
from rtwi_train.training.balancing import balance
from rtwi_train.training.config import LOSS_UNITS, RTWIConfig

BUDGETS = [0.8**power for power in range(10)]  # shares of max_tokens_per_pass. Smaller passes even out better


class Pass(NamedTuple):
    episodes: list[Episode]
    share: float  # of its micro-batch's loss; 0 for a pass that only keeps the ranks in step
    batch_tokens: int  # in the loss of the whole batch, on all ranks


def plan_passes(groups: list[Group], args: RTWIConfig, backend: Backend, environment: Environment) -> list[list[Pass]]:
    """The passes of each micro-batch. Every pass runs collectives, so all ranks get equally many, and at least one."""
    size = args.per_device_train_batch_size // args.num_generations
    batch_tokens = sum(ranks.gather(sum(_loss_tokens(group, args) for group in groups)))
    micro_batches = [[row for group in groups[at : at + size] for row in group] for at in range(0, len(groups), size)]

    def split(episodes: list[Episode], budget: float) -> list[Pass]:
        useful = [row for row in episodes if _loss_tokens([row], args) and _has_gradient(row.trace, args)]
        parts = backend.split(useful, math.ceil(budget * args.max_tokens_per_pass))
        return [Pass(part, _share(part, episodes, args), batch_tokens) for part in parts]

    # So many micro-batches always fall in one update. Any of them, on any rank, can then run a pass of theirs.
    pooled, planned = math.gcd(args.steps_per_generation, args.gradient_accumulation_steps), []
    for start in range(0, len(micro_batches), pooled):
        pool, budgets = micro_batches[start : start + pooled], BUDGETS if ranks.count() > 1 else [1.0]
        rounds = balance([[one for rows in pool for one in split(rows, budget)] for budget in budgets], _size)
        rounds += [None] * (len(pool) - len(rounds))
        passes = [one or Pass([_idle_episode(environment)], 0.0, batch_tokens) for one in rounds]
        planned += [passes[at :: len(pool)] for at in range(len(pool))]
    return planned


def kl_turns(trace: Trace, args: RTWIConfig) -> list[bool]:
    """Whether the KL term applies to each turn."""
    scope = args.kl_on or ("unlabelled_answers" if args.unlabelled else "all")
    is_held = scope == "answers" or trace.ground_truth is None
    return [bool(args.beta) and (scope == "all" or (is_held and not turn.call_spans)) for turn in trace.turns]


def _has_gradient(trace: Trace, args: RTWIConfig) -> bool:
    return any(trace.turn_advantages) or any(kl_turns(trace, args))


def _share(part: list[Episode], micro_batch: list[Episode], args: RTWIConfig) -> float:
    """Some of trl's losses average over what one call holds, and a pass holds only a part of its micro-batch."""
    match LOSS_UNITS[args.loss_type]:
        case "traces":
            return len(part) / args.per_device_train_batch_size
        case "tokens":
            return _loss_tokens(part, args) / _loss_tokens(micro_batch, args)
    return 1.0


def _loss_tokens(episodes: Iterable[Episode], args: RTWIConfig) -> int:
    masked = {"token_limit": args.mask_truncated_completions or args.mask_over_turn, "turn_limit": args.mask_over_turn}
    return sum(len(episode.sampled) for episode in episodes if not masked.get(episode.trace.stop_reason or ""))


def _size(one: Pass) -> int:
    return sum(map(len, {row.prompt for row in one.episodes})) + sum(len(row.suffix) for row in one.episodes)


def _idle_episode(environment: Environment) -> Episode:
    """As small as can be, but with an image, so that it runs every module."""
    settings = replace(environment.settings, system_prompt="", describe_tools=False, max_pixels=1)
    bare, family = Environment(environment.family, settings, environment.toolbox), environment.family
    episode = Episode(
        bare.prompt(Question("idle", Image.new("RGB", (1, 1)) if family.reads_images else None, "?", "")), 0
    )
    episode.take_turn(Sample([family.end_of_turn_id] * 2))
    return episode
