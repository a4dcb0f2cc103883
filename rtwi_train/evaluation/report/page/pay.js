// How each turn of a training trace got its advantage: terms × weights = reward, less the group's mean.
const REWARD_TERMS = new Map([
  ["correctness", "the answer's credit"],
  ["tool", "right, after zooming"],
  ["mining", "from the mining score"],
  ["reasoning", "from the reasoning score"],
  ["leap", "from the leap"],
  ["zoom_value", "the reasoning score's rank in the group, times how well that rank has predicted right answers"],
  ["zoom_vote", "1 for the answer that won the group's vote"],
  ["zoom_reasoning", "the reasoning score's rank in the group, from -1 to 1"],
  ["zoom_leap", "the rank in the group of the leap, relative to both scores"],
  ["zoom_box", "how much of the gold boxes the crops hold"],
]);

const callsTool = (turn) => turn.call_spans?.length > 0;

/** The one or two ways in which a trace's turns are paid. `prefix` starts the names of their fields. */
function paysOf({ scoring, turns }) {
  if (!isSet(scoring.zoom_advantage)) return [{ prefix: "", label: "every turn" }];
  return [
    turns.some(callsTool) && { prefix: "zoom_", label: "calls" },
    !turns.every(callsTool) && { prefix: "", label: "answer" },
  ].filter(Boolean);
}

function drawTurnPay(turn, scoring) {
  const advantage = (callsTool(turn) ? scoring.zoom_advantage : null) ?? scoring.advantage;
  return (
    isSet(advantage) &&
    make("p", "note turn-pay", `${callsTool(turn) ? "Call" : "Answer"}: advantage ${signed(advantage)}`)
  );
}

/** For the line that names a trace. */
function summarisePay(trace) {
  if (!isSet(trace.scoring.advantage)) return null;
  return paysOf(trace).map(({ prefix, label }) => {
    const advantage = trace.scoring[`${prefix}advantage`];
    return tag(`${label} ${signed(advantage)}`, advantage < 0 ? "dropped" : "");
  });
}

/** The mean of a group's rewards, and what their advantages were divided by, if anything. */
function baseline(traces, prefix) {
  const paid = traces.map((trace) => trace.scoring).filter((scoring) => isSet(scoring[`${prefix}reward`]));
  const rewards = paid.map((scoring) => scoring[`${prefix}reward`]);
  const mean = sum(rewards) / rewards.length;
  // The divisor is read off the advantages, since the calls' is not always the deviation of their own rewards.
  const advantages = paid.map((scoring) => scoring[`${prefix}advantage`]);
  const [highest, advantage] = [Math.max(...rewards) - mean, Math.max(...advantages)];
  return { mean, divisor: advantage > 0 && Math.abs(advantage - highest) > 1e-6 ? highest / advantage : null };
}

function drawPay(trace, traces) {
  const { scoring } = trace;
  if (!scoring.rewards) {
    return isSet(scoring.advantage) && note("Not rewarded: the judge failed in its group, or no reward applies to it.");
  }
  const pays = paysOf(trace).map(({ prefix, label }) => ({
    label,
    weights: scoring[`${prefix}weights`],
    reward: scoring[`${prefix}reward`],
    advantage: scoring[`${prefix}advantage`],
    ...baseline(traces, prefix),
  }));
  const product = (value, weight) =>
    weight ? `× ${Number(weight.toPrecision(4))} = ${fixed(value * weight)}` : "not paid";
  const rows = Object.entries(scoring.rewards).map(([name, value]) => [
    name,
    fixed(value),
    ...pays.map(({ weights }) => (weights ? product(value, weights[name]) : "")),
  ]);
  const addTotal = (label, field, format) =>
    rows.push([
      make("b", "", label),
      "",
      ...pays.map((pay) => (Number.isFinite(pay[field]) ? format(pay[field]) : "")),
    ]);
  addTotal("reward", "reward", fixed);
  addTotal("less the group's mean", "mean", fixed);
  if (pays.some((pay) => pay.divisor)) addTotal("divided by its deviation", "divisor", fixed);
  addTotal("advantage", "advantage", signed);
  const unpaid = scoring.zoom_weights && !Object.values(scoring.weights ?? {}).some(Boolean);
  const scores = Object.entries(scoring.scores ?? {}).map(([name, score]) => `${name} ${fixed(score)}`);
  return [
    scores.length > 0 && note(`Scores: ${scores.join(", ")}`),
    drawTable("pay", ["term", "value", ...pays.map((pay) => pay.label)], rows),
    unpaid && note("No term pays the answer."),
    !scoring.weights &&
      !scoring.zoom_weights &&
      note("The reward is a weighted sum. This file does not hold the weights."),
  ];
}

/** It explains those of the built-in terms that the group has. */
function payLegend(traces) {
  const used = [...REWARD_TERMS].filter(([name]) => traces.some((trace) => name in (trace.scoring.rewards ?? {})));
  return [
    "Training makes a turn more likely if its advantage is positive. A stage's score is minus the mean of its largest ",
    "token entropies, and the leap is the gain from mining (the turns before the last) to reasoning (the last).",
    used.map(([name, meaning]) => [" ", make("b", "", name), `: ${meaning}.`]),
  ];
}
