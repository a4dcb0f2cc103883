"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

Series = Mapping[str, Sequence[tuple[float, float]]]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 230, 62, 22, 10, 44
MAX_POINTS = 400


def line_chart(title: str, x_label: str, series: Series) -> str:
    series = {name: [point for point in points if all(map(math.isfinite, point))] for name, points in series.items()}
    series = {name: points[:: math.ceil(len(points) / MAX_POINTS)] for name, points in series.items() if points}
    if not series:
        return ""
    x_ticks, y_ticks = (_ticks([point[axis] for points in series.values() for point in points]) for axis in (0, 1))

    def across(value: float) -> float:
        return round(LEFT + (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (WIDTH - LEFT - RIGHT), 1)

    def down(value: float) -> float:
        return round(TOP + (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]) * (HEIGHT - TOP - BOTTOM), 1)

    parts = [f'<text x="{(LEFT + WIDTH) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{escape(x_label)}</text>']
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {down(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{down(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts += [f'<text x="{across(x)}" y="{HEIGHT - 25}" text-anchor="middle">{x:g}</text>' for x in x_ticks]
    legend = []
    for index, (name, points) in enumerate(series.items()):
        colour, placed = COLOURS[index % len(COLOURS)], [(across(x), down(y)) for x, y in points]
        parts.append(f'<polyline stroke="{colour}" points="{" ".join(f"{x},{y}" for x, y in placed)}"/>')
        parts += [f'<circle fill="{colour}" cx="{x}" cy="{y}" r="2.5"/>' for x, y in placed if len(placed) < 12]
        legend.append(f'<span><b style="color:{colour}">&#9679;</b> {escape(name)}</span>')
    picture = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f'<figure><figcaption>{escape(title)}</figcaption>{picture}<p class="legend">{" ".join(legend)}</p></figure>'


def _ticks(values: Sequence[float]) -> list[float]:
    """A few round numbers that enclose the values."""
    low, high = min(values), max(values)
    if high - low < 1e-9:
        low, high = low - 1, high + 1
    size = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(size * factor for factor in (1, 2, 5, 10) if (high - low) / (size * factor) <= 5)
    return [round(n * step, 12) for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
