"""The turn loop."""

from collections.abc import Iterator, Sequence

from rtwi_train.models.policy import Policy
from rtwi_train.models.segment import Segment
from rtwi_train.question import Question
from rtwi_train.rollout.engine import Request, TransformersEngine
from rtwi_train.rollout.episode import Environment, Episode
from rtwi_train.rollout.sampling import Sampling


def roll_out(
    policy: Policy,
    environment: Environment,
    questions: Sequence[Question],
    group_size: int,
    sampling: Sampling,
    batch_size: int,
) -> Iterator[list[Episode]]:
    """A finished group for each question, in order. About `batch_size` traces are sampled at a time."""
    questions_at_once = max(batch_size // group_size, 1)
    for start in range(0, len(questions), questions_at_once):
        groups = environment.begin(questions[start : start + questions_at_once], group_size)
        for first in range(0, group_size, batch_size):  # more than once only for a group larger than a batch
            _finish(policy, sampling, [group[first : first + batch_size] for group in groups])
        yield from groups


def _finish(policy: Policy, sampling: Sampling, groups: list[list[Episode]]) -> None:
    engine = TransformersEngine(policy, sampling, [group[0].prompt for group in groups], len(groups[0]))
    episodes = [episode for group in groups for episode in group]
    unread = {row: Segment() for row in range(len(episodes))}
    while unread:
        samples = engine.sample_turns({row: Request(new, episodes[row].max_turn_tokens) for row, new in unread.items()})
        observations = {row: episodes[row].take_turn(sample) for row, sample in samples.items()}
        unread = {row: observation for row, observation in observations.items() if observation is not None}
