// One question, with a column for each model that is shown.
const OPEN_TRACES = 2;
const STOPS = { turn_limit: "turn limit", token_limit: "token limit" };

function drawTrace(trace, detail, blobs, vote) {
  const title = make("summary", "", mark(trace.correct), `#${trace.idx}: ${trace.answer ?? "no answer"}`);
  const { credit, confidences } = trace.scoring;
  const figures = [
    trace.stop in STOPS && tag(`cut off: ${STOPS[trace.stop]}`, "dropped"),
    trace.scoring.verdict === "failed" && tag("the judge failed", "dropped"),
    isSet(credit) && tag(`credit ${fixed(credit, 2)}`),
    vote ? vote.summarise(trace) : summarisePay(trace),
  ];
  title.append(make("span", "", figures));
  const element = make("details", "trace", title);
  const fill = () => {
    const parts = [
      vote?.explain(trace),
      trace.resetText && drawResult("Added to the prompt:", trace.resetText),
      trace.turns.map((turn) => drawTurn(turn, trace, detail, blobs)),
      confidences.length > 0 && note(`Confidence by cycle: ${confidences.map((value) => fixed(value)).join(", ")}`),
      !vote && drawPay(trace, detail.traces),
    ];
    element.append(make("div", "", parts));
  };
  element.addEventListener("toggle", fill, { once: true });
  return element;
}

function drawOutcome(entry) {
  const right = entry.ungraded ? `${entry.right} to ${entry.right + entry.ungraded}` : entry.right;
  const counts = isSet(entry.truth)
    ? `${right} of ${counted(entry.traces, "trace")} right`
    : `${counted(entry.traces, "trace")}, neither right nor wrong`;
  const vote = isSet(entry.step) ? `Step ${entry.step}` : `RTWI vote: ${entry.answer ?? "none"}`;
  return make("p", "outcome", mark(entry.correct), `${vote} · ${counts}`);
}

const shellWord = (text) => (/^[\w./:=@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function drawColumn({ name, model, entry, detail }) {
  const column = make(
    "section",
    "column",
    make("h4", "", name),
    entry ? drawOutcome(entry) : note("It has no traces of this question."),
  );
  if (entry && !detail) {
    const command = make("code", "", `rtwi report DIR --questions ${shellWord(entry.qid)}`);
    column.append(note("Its traces were left out to keep this file small. To add them, run: ", command));
  }
  if (!detail) return column;
  const images = drawImages(detail, entry.blobs.images, model);
  const vote = detail.calibration && new VoteView(detail);
  const traces = detail.traces.map((trace, index) => {
    const element = drawTrace(trace, detail, entry.blobs, vote);
    element.open = index < OPEN_TRACES;
    for (const event of ["pointerenter", "focusin"]) element.addEventListener(event, () => images.light(trace));
    for (const event of ["pointerleave", "focusout"]) element.addEventListener(event, () => images.light(null));
    return element;
  });
  const text = make("div", "", vote?.draw(), traces);
  column.append(make("div", "body", images.element, text));
  return column;
}

/** `sides` are each a model's name, what is known of the model, and its entry for the question, if any. */
async function drawQuestion(sides, link) {
  const unpacked = await Promise.all(sides.map(({ entry }) => entry?.blobs && unpack(entry.blobs.traces)));
  const { qid, question, truth, category, step } = sides.find((side) => side.entry).entry;
  const whole = unpacked.find(Boolean) ?? { question, options: [] };
  const options = whole.options.map((option, index) => `\n${String.fromCharCode(65 + index)}. ${option}`);
  const anchor = Object.assign(make("a", "", qid), { href: link, title: "A link to this question" });
  const columns = sides.map((side, index) => drawColumn({ ...side, detail: unpacked[index] }));
  return make(
    "div",
    "",
    make("h3", "", whole.question, options),
    make(
      "p",
      "about",
      isSet(truth) ? `Truth: ${truth}` : "No known answer",
      " · ",
      anchor,
      category && ` · ${category}`,
    ),
    unpacked.some(Boolean) &&
      note(isSet(step) ? payLegend(whole.traces) : VOTE_LEGEND, ` Darker tokens have more entropy. ${BOX_LEGEND}`),
    make("div", sides.length > 1 ? "columns two" : "columns", columns),
  );
}
