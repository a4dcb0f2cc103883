// Draws each <figure data-chart> with uPlot, once it is first shown.
const PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"];
// These keep their colour in every chart. Other series are coloured by their place, which empty ones keep too.
const SERIES_COLOURS = new Map([
  ["pass@1", "#777777"],
  ["majority", "#0072b2"],
  ["asc", "#e69f00"],
  ["rtwi", "#9c4fa0"],
  ["right", "#009e73"],
  ["wrong", "#d55e00"],
]);
const CHART_HEIGHT = 170;

const chartNumber = (value) =>
  value === null || value === undefined ? "–" : String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));

function drawChart(figure) {
  const chart = JSON.parse(figure.dataset.chart);
  const lines = chart.series
    .map(([label, points], place) => {
      const stroke = SERIES_COLOURS.get(label) ?? PALETTE[place % PALETTE.length];
      return { label, stroke, values: new Map(points) };
    })
    .filter((line) => line.values.size);
  const xs = [...new Set(lines.flatMap((line) => [...line.values.keys()]))].sort((one, other) => one - other);
  // While the pointer is elsewhere, the legend gives the last values.
  const legendValue = (plot, value, series, index) => chartNumber(index === null ? plot.data[series].at(-1) : value);
  const axis = { font: "11px system-ui", stroke: "#5a626b", values: (plot, ticks) => ticks.map(chartNumber) };
  const options = {
    width: figure.clientWidth,
    height: CHART_HEIGHT,
    scales: {
      x: { time: false },
      y: { range: (plot, low, high) => (low === high ? [low - 1, high + 1] : uPlot.rangeNum(low, high, 0.1, true)) },
    },
    axes: [
      { ...axis, size: 28 },
      { ...axis, size: 58, space: 24 },
    ],
    series: [
      { label: chart.x, value: legendValue },
      ...lines.map(({ label, stroke }) => ({ label, stroke, width: 1.8, spanGaps: true, value: legendValue })),
    ],
  };
  return new uPlot(options, [xs, ...lines.map((line) => xs.map((x) => line.values.get(x) ?? null))], figure);
}

const plots = new Map();
const chartSizes = new ResizeObserver((changes) => {
  for (const { target: caption } of changes) {
    const figure = caption.parentElement;
    if (plots.has(figure)) plots.get(figure).setSize({ width: figure.clientWidth, height: CHART_HEIGHT });
    else if (figure.clientWidth) plots.set(figure, drawChart(figure));
  }
});
// A caption is as wide as its figure, and drawing does not change its size.
for (const caption of document.querySelectorAll("figure[data-chart] figcaption")) chartSizes.observe(caption);
