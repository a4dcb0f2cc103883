"""Turning a rewarded batch into forward and backward passes, whose weighted losses add up to trl's on the batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from rtwi_train.backends import ranks
from rtwi_train.backends.sampling import Sample
from rtwi_train.backends.shared_prefix.packing import split_by_tokens
from rtwi_train.core.question import Question
from rtwi_train.rollout.episode import Environment, Episode
from rtwi_train.training.config import LOSS_UNITS


class Pack(NamedTuple):
    episodes: list[Episode]
    share: float  # of its micro-batch's loss; 0 for a pass that only keeps the ranks in step


def loss_tokens(episode: Episode, args: Any) -> int:
    masked = {"token_limit": args.mask_truncated_completions or args.mask_over_turn, "turn_limit": args.mask_over_turn}
    return 0 if masked.get(episode.trace.stop_reason or "") else len(episode.sampled)


def plan_packs(groups: Sequence[list[Episode]], args: Any, environment: Environment) -> list[Pack]:
    """For one micro-batch. Every pass runs collectives, so all ranks get equally many, and at least one."""
    episodes = [episode for group in groups for episode in group]
    # Without a KL term, a trace with no advantage has no gradient.
    useful = [each for each in episodes if loss_tokens(each, args) and (args.beta or each.trace.advantage)]
    packs = []
    # Largest first: the ranks wait for each other after every pass.
    for own in sorted(split_by_tokens(useful, args.max_tokens_per_pass), key=_tokens, reverse=True):
        tokens, all_tokens = (sum(loss_tokens(each, args) for each in part) for part in (own, episodes))
        shares = {"traces": len(own) / args.per_device_train_batch_size, "tokens": tokens / all_tokens, None: 1.0}
        packs.append(Pack(own, shares[LOSS_UNITS[args.loss_type]]))
    return packs + [Pack([_idle_episode(environment)], 0.0) for _ in range(max(ranks.most(len(packs)), 1) - len(packs))]


def _tokens(pack: list[Episode]) -> int:
    return sum(map(len, {episode.prompt for episode in pack})) + sum(len(episode.suffix) for episode in pack)


def _idle_episode(environment: Environment) -> Episode:
    """As small as can be, but with an image, so that it runs every module."""
    bare = replace(
        environment, settings=replace(environment.settings, system_prompt="", describe_tools=False, max_pixels=1)
    )
    image = Image.new("RGB", (1, 1)) if environment.family.vision_modules else None
    [episode] = bare.pose(Question("idle", image, "?", "")).episodes(0, 1)
    episode.take_turn(Sample([environment.family.end_of_turn_id] * 2))
    episode.trace.advantage = 0.0
    return episode
