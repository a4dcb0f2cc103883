"""Evaluation during training, with the sampling and the votes of `rtwi eval`."""

from collections.abc import Sequence
from pathlib import Path

from rtwi_train.core.files import replacing
from rtwi_train.core.trace import Trace, write_traces
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import Tally
from rtwi_train.rtwi.voting import VoteOptions

FIGURES = ("pass@1", "majority", "rtwi", "tool_rate", "tokens_per_trace", "cycles", "oops")


def figures_of(groups: Sequence[list[Trace]]) -> dict[str, float]:
    tally = Tally(VoteOptions(), ["rtwi", "majority"])
    for group in groups:
        tally.add(Group(group))
    summary = tally.summary() if groups else {}
    figures = {name: summary.get(name) for name in FIGURES}
    figures |= {f"auroc/{name}": value for name, value in summary.get("auroc", {}).items()}
    return {"questions": len(groups), **{name: value for name, value in figures.items() if value is not None}}


def save_groups(path: Path, groups: Sequence[list[Trace]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        write_traces(file, [trace for group in groups for trace in group])
