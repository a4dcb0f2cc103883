"""Summaries as rows of text, for the terminal and the report."""

from collections.abc import Mapping, Sequence

from rtwi_train.metrics.measures import SCORES
from rtwi_train.metrics.tally import Summary

Rows = list[list[str]]
LEGEND = "Percent, with 95% intervals; differences are paired. Tokens are sampled tokens."


def model_rows(summaries: Mapping[str, Summary]) -> Rows:
    rows = [
        ["", "questions", "pass@1", "majority", "rtwi", "pass@1 vs first", "zoomed", "tokens a trace", "cycles", "oops"]
    ]
    recursive = any(summary["cycles"] > 1 for summary in summaries.values())
    for name, summary in summaries.items():
        accuracies = [accuracy(summary, measure) for measure in rows[0][2:5]]
        change = _difference(summary.get("vs_first", {}).get("pass@1"))
        usage = [_percent(summary["tool_rate"]), f"{summary['tokens_per_trace']:.0f}"]
        usage += [
            f"{summary[key]:.2f}" if recursive and summary[key] is not None else "-" for key in ("cycles", "oops")
        ]
        rows.append([name, str(summary["questions"]), *accuracies, change, *usage])
    return _without_empty_columns(rows)


def method_rows(summaries: Mapping[str, Summary]) -> Rows:
    rows = [["", "method", "accuracy", "vs majority", "tokens saved", "mIoU", "consistency"]]
    for name, summary in summaries.items():
        for method, own in summary["methods"].items():
            saved = "about " * summary.get("token_saving_is_estimated", False) + _percent(own["token_saving"])
            cues = [_percent(own["miou"]), _percent(own["cue_consistency"])]
            rows.append([name, method, accuracy(summary, method), _difference(own["vs_majority"]), saved, *cues])
            name = ""
    return _without_empty_columns(rows)


def trace_rows(summaries: Mapping[str, Summary]) -> Rows:
    passes = [*dict.fromkeys(name for each in summaries.values() for name in each["intervals"] if "@" in name)]
    rows = [["", *passes, *(f"AUROC {name}" for name in SCORES), "top entropy in calls"]]
    for name, summary in summaries.items():
        shares = [*map(summary.get, passes), *summary["auroc"].values(), summary["call_entropy_share"]]
        rows.append([name, *map(_percent, shares)])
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
    for name, summary in summaries.items():
        if summary["ungraded"]:
            lines.append(f"{name}: the judge failed on {summary['ungraded']} traces, which are left out.")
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
    return "\n\n".join([*map(align, tables), "\n".join(map(printable, [LEGEND, *remarks]))])


def align(rows: Sequence[Sequence[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Text from a file or a model, without anything that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def accuracy(summary: Summary, measure: str) -> str:
    if measure not in summary:
        return "-"
    low, high = summary["intervals"][measure]
    return f"{100 * summary[measure]:.1f} [{100 * low:.0f}, {100 * high:.0f}]"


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
