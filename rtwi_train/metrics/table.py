"""Summaries as rows of text, for the terminal and the report."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len, set_cell_size

from rtwi_train.metrics.measures import SCORES
from rtwi_train.metrics.tally import Summary

Rows = list[list[str]]
LEGEND = (
    "Percent, with 95% intervals; differences are paired. Tokens are sampled tokens.\n"
    "Format: traces with a marked answer. Any format: pass@1 if plainly stated answers count too."
)


def model_rows(summaries: Mapping[str, Summary]) -> Rows:
    """A header, and each model's main figures."""
    header = ["", "questions", "pass@1", "majority", "rtwi", "pass@1 vs first", "format", "any format"]
    rows = [[*header, "zoomed", "tokens a trace", "cycles", "oops"]]
    recursive = any(summary["cycles"] > 1 for summary in summaries.values())
    for name, summary in summaries.items():
        accuracies = [accuracy(summary, measure) for measure in header[2:5]]
        change = _difference(summary.get("vs_first", {}).get("pass@1"))
        usage = [_percent(summary["tool_rate"]), f"{summary['tokens_per_trace']:.0f}"]
        usage += [
            f"{summary[key]:.2f}" if recursive and summary[key] is not None else "-" for key in ("cycles", "oops")
        ]
        rows.append([name, str(summary["questions"]), *accuracies, change, *_format_cells(summary), *usage])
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
        f"{name}: {category}": {**summary, "vs_first": {}, **own}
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
