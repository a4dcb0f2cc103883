// How the RTWI vote came about: the filter, and the weight behind each answer.
const FILTERED = { "unreliable mining": "mining", "unreliable reasoning": "reasoning" };
const FATES = {
  aborted: "An online vote stops a trace in mid-turn, once the turn's reliability falls under eta_mining.",
  "not needed": "The vote had ended before it: the traces agreed, or the budget was spent.",
  "no answer": "It gave no answer that could vote.",
};

/** What the page shows of one question's vote. */
class VoteView {
  constructor({ traces, calibration }) {
    this.traces = traces;
    this.k = calibration.k;
    this.zoomed = isSet(calibration.eta_mining);
    this.etas = { mining: calibration.eta_mining ?? calibration.eta_reasoning, reasoning: calibration.eta_reasoning };
    this.decimals = { mining: this.decimalsFor("mining"), reasoning: this.decimalsFor("reasoning"), leap: 3 };
    const voters = traces.filter((trace) => isSet(trace.logWeight));
    const largest = Math.max(...voters.map((trace) => trace.logWeight));
    const weights = voters.map((trace) => Math.exp(trace.logWeight - largest));
    this.shares = new Map(voters.map((trace, index) => [trace, weights[index] / sum(weights)]));
  }

  /** Enough decimals that no score under its threshold looks equal to it. */
  decimalsFor(stage) {
    const under = this.traces.map((trace) => trace.scores[stage]).filter((score) => score < this.etas[stage]);
    let decimals = 3;
    while (decimals < 20 && under.some((score) => fixed(score, decimals) === fixed(this.etas[stage], decimals)))
      decimals++;
    return decimals;
  }

  eta(stage) {
    return fixed(this.etas[stage], this.decimals[stage]);
  }

  percent(traces) {
    const share = sum(traces.map((trace) => this.shares.get(trace) ?? 0));
    return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
  }

  /** For the line that names a trace. */
  summarise(trace) {
    const scores = Object.entries(trace.scores).map(([name, score]) => `${name} ${fixed(score, this.decimals[name])}`);
    return [
      trace.fate !== "voted" && tag(trace.fate, "dropped"),
      this.shares.has(trace) && tag(`weight ${this.percent([trace])}`),
      make("span", "note", ` ${scores.join(", ")}`),
    ];
  }

  /** Why a trace did not vote. */
  explain(trace) {
    const stage = FILTERED[trace.fate];
    if (!stage) return trace.fate in FATES && note(FATES[trace.fate]);
    const score = fixed(trace.scores[stage], this.decimals[stage]);
    return note(`Dropped: its ${stage} reliability, ${score}, is under the threshold of ${this.eta(stage)}.`);
  }

  drawAnswers() {
    const answers = Map.groupBy(this.traces, (trace) => trace.candidate);
    const weight = (traces) => sum(traces.map((trace) => this.shares.get(trace) ?? 0));
    const won = (traces) => traces.some((trace) => trace.winner);
    const rows = [...answers.values()]
      .sort((one, other) => won(other) - won(one) || weight(other) - weight(one) || other.length - one.length)
      .map((traces) => {
        const first = traces.find((trace) => trace.winner) ?? traces[0];
        const name = isSet(first.candidate) ? [mark(first.correct), first.answer] : "no answer";
        const bar = make("span", "bar");
        bar.style.width = `${80 * weight(traces)}px`;
        const voted = traces.filter((trace) => this.shares.has(trace));
        return [name, String(traces.length), String(voted.length), [bar, this.percent(traces)]];
      });
    return drawTable("answers", ["answer", "traces", "voted", "weight"], rows);
  }

  draw() {
    const mining = this.zoomed ? `eta_mining = ${this.eta("mining")} and ` : "";
    const noneKept = this.shares.size > 0 && !this.traces.some((trace) => trace.fate === "voted");
    return [
      this.drawAnswers(),
      noneKept && note("The filter kept no answer, so every trace that answered has an equal weight."),
      note(`k = ${this.k}. Thresholds: ${mining}eta_reasoning = ${this.eta("reasoning")}.`),
    ];
  }
}

const VOTE_LEGEND =
  "A trace's last turn is its reasoning stage, and those before it are mining. A stage's reliability is minus the " +
  "mean of its k largest token entropies. The vote fits k and each stage's threshold, eta, to a question's traces. It " +
  "drops those under a threshold, and weighs the others by their leap, the gain from mining to reasoning.";
