"""Summaries as rows of text, for the terminal and the report."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rich.cells import cell_len, set_cell_size

from rtwi_train.metrics.measures import SCORES
from rtwi_train.metrics.tally import Summary

Rows = list[list[str]]
LEGEND = (
    "Percent, with 95% intervals; differences are paired. Tokens are sampled tokens.\n"
    "Format: traces with a marked answer. Any format: pass@1 if plainly stated answers count too.\n"
    "Grounded: right traces whose crops held the gold boxes."
)
BEST_CHECKPOINT = "The best checkpoint was picked on these questions, which flatters it."
_CHECKPOINT = re.compile(r"(?:(?P<run>.*)/)?checkpoint-(?P<step>\d+)/?")
_BARS = "▁▂▃▄▅▆▇█"


def checkpoint_runs(summaries: Mapping[str, Summary]) -> dict[str, dict[int, str]]:
    """For each run of which several checkpoints were evaluated, their names in order of step."""
    runs: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_CHECKPOINT.fullmatch, summaries)):
        runs[match["run"] or "."][int(match["step"])] = match[0]
    return {run: dict(sorted(names.items())) for run, names in runs.items() if len(names) > 1}


def leading(summaries: Mapping[str, Summary]) -> dict[str, Summary]:
    """The models to show first: of a run's checkpoints, only the one with the best pass@1, and its controls."""
    others = set()
    for names in checkpoint_runs(summaries).values():
        others |= {*names.values()} - {max(names.values(), key=lambda name: _pass_rate(summaries[name]))}
    others |= {name for name, row in summaries.items() if "vs_own_model" in row and row["compared_with"] in others}
    return {name: summary for name, summary in summaries.items() if name not in others}


def format_evaluation(summaries: Mapping[str, Summary], online_too: bool = False) -> str:
    """What `rtwi eval` prints. A run's checkpoints make one curve of bars, and only the best of them gets rows."""
    curves, shown = "", leading(summaries)
    best: dict[str, Summary] = {}
    for run, names in checkpoint_runs(summaries).items():
        rates, steps = [_pass_rate(summaries[name]) for name in names.values()], list(names)
        low, high = min(rates), max(rates)
        bars = "".join(_BARS[round((len(_BARS) - 1) * (rate - low) / (high - low or 1))] for rate in rates)
        curves += f"{printable(run)}: pass@1 from step {steps[0]} to {steps[-1]}  {bars}  lowest {_percent(low)}, "
        curves += f"best {_percent(high)} at step {steps[rates.index(high)]}\n\n"
        best |= {name: shown[name] for name in names.values() if name in shown}
    remarks = notes(summaries) + ([f"{BEST_CHECKPOINT} The report has the others."] if best else [])
    voted = best or shown
    replays = {f"{name}, replayed online": summary["online"] for name, summary in voted.items() if online_too}
    return curves + format_tables(model_rows(shown), method_rows(voted | replays), remarks=remarks)


def model_rows(summaries: Mapping[str, Summary]) -> Rows:
    """A header, and each model's main figures."""
    header = ["", "questions", "pass@1", "majority", "rtwi", "pass@1 change", "from", "format", "any format"]
    rows = [[*header, "zoomed", "grounded", "tokens a trace", "cycles", "oops"]]
    recursive = any(summary["cycles"] > 1 for summary in summaries.values())
    for name, summary in summaries.items():
        accuracies = [accuracy(summary, measure) for measure in header[2:5]]
        paired = summary.get("vs_own_model" if "vs_own_model" in summary else "vs_first", {}).get("pass@1")
        change = [_difference(paired), summary.get("compared_with", "-") if paired else "-"]
        usage = [_percent(summary["tool_rate"]), _percent(summary["grounded"]), f"{summary['tokens_per_trace']:.0f}"]
        usage += [
            f"{summary[key]:.2f}" if recursive and summary[key] is not None else "-" for key in ("cycles", "oops")
        ]
        rows.append([name, str(summary["questions"]), *accuracies, *change, *_format_cells(summary), *usage])
    return _without_empty_columns(rows)


def method_rows(summaries: Mapping[str, Summary]) -> Rows:
    """A header, and a row for each model and voting method."""
    rows = [["", "method", "accuracy", "vs majority", "tokens saved", "mIoU", "consistency"]]
    for name, summary in summaries.items():
        for method, own in summary["methods"].items():
            saved = "about " * summary.get("token_saving_is_estimated", False) + _percent(own["token_saving"])
            cues = [_percent(own["miou"]), _percent(own["cue_consistency"])]
            rows.append([name, method, accuracy(summary, method), _difference(own["vs_majority"]), saved, *cues])
            name = ""
    return _without_empty_columns(rows)


def trace_rows(summaries: Mapping[str, Summary]) -> Rows:
    """A header, and each model's figures about single traces."""
    names = {name for summary in summaries.values() for name in summary["intervals"] | summary["bounds"]}
    passes = sorted((name for name in names if "@" in name), key=lambda name: int(name.removeprefix("pass@")))
    rows = [["", *passes, "format", "any format", *(f"AUROC {name}" for name in SCORES), "top entropy in calls"]]
    for name, summary in summaries.items():
        accuracies = [accuracy(summary, measure, interval=False) for measure in passes]
        shares = map(_percent, [*summary["auroc"].values(), summary["call_entropy_share"]])
        rows.append([name, *accuracies, *_format_cells(summary), *shares])
    return _without_empty_columns(rows)


def by_category(summaries: Mapping[str, Summary]) -> dict[str, Summary]:
    return {
        f"{name}: {category}": {**summary, "vs_own_model": {}, **own}
        for name, summary in summaries.items()
        for category, own in summary["categories"].items()
    }


def notes(summaries: Mapping[str, Summary]) -> list[str]:
    """What a reader must know before trusting the figures."""
    lines = []
    if len({summary["questions"] for summary in summaries.values()}) > 1:
        lines.append("The models answered different questions. Only the paired differences compare like with like.")
    for name, summary in summaries.items():
        if summary["grader"]:
            lines.append(f"Accuracies are the mean credit from the grader {summary['grader']}.")
        if summary["ungraded"]:
            lines.append(f'{name}: the judge failed on {summary["ungraded"]} traces. "A to B" are bounds.')
        if summary["judged"] and summary["format_rate"] < 1:
            lines.append(f"{name}: the judge sees only marked answers, so any format is a lower bound.")
        if summary["token_saving_is_estimated"]:
            lines.append(
                f"{name}: a live run. pass@k and the cost of the full budget come from its warm-up traces. "
                f"{summary['discarded_tokens']:,} more tokens were sampled ahead and discarded."
            )
        cut = sum(summary["stop_reasons"].get(reason, 0) for reason in ("turn_limit", "token_limit", "no_answer"))
        if cut > 0.05 * summary["traces"]:
            reasons = ", ".join(f"{reason} {count}" for reason, count in summary["stop_reasons"].items())
            lines.append(f"{name}: {cut / summary['traces']:.0%} of traces gave no answer ({reasons}).")
        reasons_left_out = summary["unavailable"]
        for reason in dict.fromkeys(reasons_left_out.values()):
            methods = ", ".join(method for method, own in reasons_left_out.items() if own == reason)
            lines.append(f"Left out: {methods} ({reason}).")
    return list(dict.fromkeys(lines))


def format_tables(*tables: Rows, remarks: Sequence[str] = ()) -> str:
    return "\n\n".join([*map(align, tables), "\n".join(map(printable, [*LEGEND.splitlines(), *remarks]))])


def align(rows: Sequence[Sequence[str]]) -> str:
    """Plain lines of any length, in columns that stay straight with wide characters."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Text from a file or a model, without anything that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def accuracy(summary: Summary, measure: str, interval: bool = True) -> str:
    """In percent. Where failed verdicts leave it open, its bounds."""
    if measure not in summary["intervals"]:
        return " to ".join(map(_percent, summary["bounds"].get(measure, [None])))
    low, high = summary["intervals"][measure]
    return _percent(summary[measure]) + (f" [{100 * low:.0f}, {100 * high:.0f}]" if interval else "")


def _pass_rate(summary: Summary) -> float:
    """Where failed verdicts leave it open, its lower bound."""
    return summary.get("pass@1", summary["bounds"].get("pass@1", [0.0])[0])


def _format_cells(summary: Summary) -> list[str]:
    return [_percent(summary["format_rate"]), accuracy(summary, "any_format", interval=False)]


def _difference(paired: Summary | None) -> str:
    if not paired:
        return "-"
    low, high = paired["interval"]
    return f"{100 * paired['difference']:+.1f} [{100 * low:+.0f}, {100 * high:+.0f}]"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def _without_empty_columns(rows: Rows) -> Rows:
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return [list(row) for row in zip(*columns, strict=True)]
