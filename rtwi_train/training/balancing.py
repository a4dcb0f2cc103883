"""Sharing out an update's passes. In a round each rank runs one pass, and all wait for the largest."""

import pickle
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import TypeVar

from rtwi_train.backends import ranks
from rtwi_train.models.segment import Picture
from rtwi_train.rollout.environment import Environment

Work = TypeVar("Work")
Sizes = Sequence[Sequence[int]]  # the tokens of each rank's passes
Round = dict[int, tuple[int, int]]  # for each rank with work: the rank that has its pass, and the pass's index there

PASS_OVERHEAD = 256  # a guess at what a pass costs beside its tokens, in tokens


def balance(splits: list[list[Work]], size: Callable[[Work], int]) -> list[Work | None]:
    """This rank's pass in each round, if any. All ranks offer as many ways to split their work; the best wins."""
    sizes = list(zip(*ranks.gather([[size(work) for work in split] for split in splits]), strict=True))
    best = min(range(len(splits)), key=lambda way: duration(sizes[way]))
    passes, rounds, here = splits[best], deal(sizes[best]), ranks.rank()
    parcels: list[dict[tuple[int, int], Work]] = [{} for _ in range(ranks.count())]
    for runner, (owner, index) in (item for one in rounds for item in one.items()):
        if owner == here != runner:
            parcels[runner][owner, index] = passes[index]
    at_hand = {(here, index): work for index, work in enumerate(passes)}
    for parcel in ranks.all_to_all([_packed(parcel) for parcel in parcels]):
        at_hand |= pickle.loads(parcel)
    return [at_hand[one[here]] if here in one else None for one in rounds]


def deal(sizes: Sizes) -> list[Round]:
    """The largest passes make the first round, and so on. Within its round, a pass stays on its rank if it can."""
    places = [(owner, index) for owner, of_rank in enumerate(sizes) for index in range(len(of_rank))]
    places.sort(key=lambda place: sizes[place[0]][place[1]], reverse=True)
    rounds = []
    for start in range(0, len(places), len(sizes)):
        members = places[start : start + len(sizes)]
        staying = {place[0]: place for place in members}
        free = (rank for rank in range(len(sizes)) if rank not in staying)
        rounds.append(staying | {next(free): place for place in members if place not in staying.values()})
    return rounds


def duration(sizes: Sizes) -> int:
    """Of all rounds, in tokens."""
    return sum(PASS_OVERHEAD + max(sizes[owner][index] for owner, index in one.values()) for one in deal(sizes))


def _packed(parcel: object) -> bytes:
    """Without image features, which are on this rank's device, and without the environment, which no pass needs."""
    pickler = pickle.Pickler(file := BytesIO())
    pickler.dispatch_table = {
        Picture: lambda picture: (Picture, (picture.image, picture.placeholder)),
        Environment: lambda _: (type(None), ()),
    }
    pickler.dump(parcel)
    return file.getvalue()
