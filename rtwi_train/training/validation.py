"""Evaluation during training, with the sampling and the votes of `rtwi eval`."""

from pathlib import Path

from rtwi_train.backends import ranks
from rtwi_train.core.trace import Trace
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import Tally
from rtwi_train.rtwi.voting import VoteOptions
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.ownership import save_log

FIGURES = ("pass@1", "majority", "rtwi", "format_rate", "any_format", "ungraded")
USAGE = ("tool_rate", "grounded", "tokens_per_trace", "cycles", "oops")


def validate(of_this_rank: list[list[Trace]], args: RTWIConfig, step: int) -> dict[str, float]:
    """Saves the groups of all ranks, and returns their figures."""
    groups = [group for of_rank in ranks.gather(of_this_rank) for group in of_rank]
    with ranks.together():
        if args.should_save and groups:
            path = Path(args.output_dir, "eval", f"step-{step:06d}.jsonl")
            save_log(path, [trace for group in groups for trace in group])
    tally = Tally(VoteOptions(), ["rtwi", "majority"])
    for group in groups:
        tally.add(Group(group))
    summary = tally.summary() if groups else {}
    figures = {name: summary.get(name) for name in (*FIGURES, *USAGE)}
    figures |= {f"auroc/{name}": value for name, value in summary.get("auroc", {}).items()}
    for name, (low, high) in summary.get("bounds", {}).items():  # failed verdicts leave these open
        figures |= {f"{name}/low": low, f"{name}/high": high}
    return {"questions": len(groups), **{name: value for name, value in figures.items() if value is not None}}
