"""Summaries as a table for the terminal."""

from collections.abc import Mapping, Sequence

from rtwi_train.evaluation.metrics import Summary


def format_table(summaries: Mapping[str, Summary]) -> str:
    measures = list(dict.fromkeys(name for summary in summaries.values() for name in summary["intervals"]))
    rows = [["", "questions", *measures, "zoomed", "tokens"]]
    for name, summary in summaries.items():
        cells = [_accuracy(summary, measure) for measure in measures]
        usage = [f"{summary['tool_rate']:.0%}", f"{summary['tokens_per_trace']:.0f}"]
        rows.append([printable(name), str(summary["questions"]), *cells, *usage])
    return align(rows) + "\nAccuracy in percent, with 95% intervals. Tokens are sampled tokens a trace."


def align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Text from a file, without anything that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def _accuracy(summary: Summary, measure: str) -> str:
    if measure not in summary:
        return "-"
    low, high = summary["intervals"][measure]
    return f"{100 * summary[measure]:5.1f} [{100 * low:.0f}, {100 * high:.0f}]"
