"use strict";
// Text from models and data reaches the page only as text nodes.
const byId = (id) => document.getElementById(id);
const entries = JSON.parse(byId("entries").textContent);
const PAGE = 200;
const OUTCOMES = {
  all: () => true,
  wrong: (entry) => entry.correct === false,
  right: (entry) => entry.correct === true,
  mixed: (entry) => entry.right > 0 && entry.right < entry.traces,
};
let selected = null;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children.flat()) if (child !== null && child !== undefined) element.append(child);
  return element;
}

const mark = (correct) => (correct === null ? null : make("b", correct ? "right" : "wrong", correct ? "✓ " : "✗ "));
const figures = (values) =>
  Object.entries(values ?? {})
    .filter(([, value]) => value !== null)
    .map(([name, value]) => `${name} ${Number(value.toFixed(3))}`)
    .join(", ");

function picture(blob, className, alt) {
  return Object.assign(make("img", className), { src: `data:image/jpeg;base64,${byId(blob).textContent}`, alt });
}

function unpack(blob) {
  const bytes = Uint8Array.from(atob(byId(blob).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function drawBox([x1, y1, x2, y2], [width, height], className) {
  const box = make("div", `box ${className}`);
  const [left, top] = [`${(100 * x1) / width}%`, `${(100 * y1) / height}%`];
  const size = { width: `${(100 * (x2 - x1)) / width}%`, height: `${(100 * (y2 - y1)) / height}%` };
  Object.assign(box.style, { left, top, ...size });
  return box;
}

const cropsOf = (turn) => (turn.boxes ?? []).map((box, index) => [turn.box_images?.[index] ?? 0, box]);

function drawTurn(turn, detail) {
  const characters = Array.from(turn.text ?? "");
  const lengths = turn.token_lengths ?? [];
  let at = 0;
  const tokens = Array.from(turn.shades, (shade, index) => {
    const length = lengths[index] ?? 0;
    const token = make("span", "", lengths.length ? characters.slice(at, (at += length)).join("") : "·");
    if (shade !== "0") token.style.background = `rgb(255 120 0 / ${shade * 10}%)`;
    return token;
  });
  const crops = cropsOf(turn).map(([image, box]) =>
    detail.crops ? picture(detail.crops[`${image},${box}`], "crop", `crop ${box}`) : make("p", "note", `crop ${box}`),
  );
  const errors = (turn.errors ?? []).map((error) => make("p", "note", `Error: ${error}`));
  return [make("div", "turn", tokens, characters.slice(at).join("")), ...crops, ...errors];
}

function drawTrace(trace, detail, frames, index) {
  const tags = [trace.fate && make("span", trace.fate === "voted" ? "tag" : "tag dropped", trace.fate)];
  if (trace.stop && trace.stop !== "answer") tags.push(make("span", "tag", `stop: ${trace.stop}`));
  const title = make("summary", "", mark(trace.correct), `#${trace.idx}: ${trace.answer ?? "no answer"}`, tags);
  title.append(make("span", "note", ` ${figures(trace.rewards ?? trace.scores)}`));
  const element = make("details", "trace", title);
  const fill = () => element.append(...trace.turns.flatMap((turn) => drawTurn(turn, detail)));
  element.addEventListener("toggle", fill, { once: true });
  element.open = index < 2;
  if (frames.length) {
    const draw = ([image, box]) => drawBox(box, detail.images[image].size, trace.correct ? "right" : "");
    const drawn = trace.turns.flatMap(cropsOf).map((crop) => frames[crop[0]].appendChild(draw(crop)));
    element.onpointerenter = () => drawn.forEach((box) => box.classList.add("lit"));
    element.onpointerleave = () => drawn.forEach((box) => box.classList.remove("lit"));
  }
  return element;
}

async function show(entry, button) {
  selected = entry;
  document.querySelector("#list [aria-current]")?.removeAttribute("aria-current");
  button.setAttribute("aria-current", "true");
  const vote = entry.answer === null && entry.correct === null ? "" : `RTWI vote: ${entry.answer ?? "none"}. `;
  const right = entry.ungraded ? `${entry.right} to ${entry.right + entry.ungraded}` : entry.right;
  const counts = `Truth: ${entry.truth ?? "unknown"}. ${right} of ${entry.traces} traces are right. `;
  const outcome = make("p", "", mark(entry.correct), vote, counts, make("span", "note", entry.category));
  if (!entry.detail) {
    const hint = `Left out to keep this file small. To see it, run: rtwi report DIR --questions ${entry.qid}`;
    byId("detail").replaceChildren(make("h3", "", entry.question), outcome, make("p", "note", hint));
    return;
  }
  const detail = await unpack(entry.detail);
  if (selected !== entry) return;
  const options = detail.options.map((option, index) => `\n${String.fromCharCode(65 + index)}. ${option}`);
  const frames = (detail.images ?? []).map(({ blob }, index) => make("div", "frame", picture(blob, "", `image ${index}`)));
  frames[0]?.append(...detail.goldBoxes.map((box) => drawBox(box, detail.images[0].size, "gold")));
  const legend = frames.length ? "Boxes: dashed is gold, green is a right trace's, orange a wrong one's. " : "No image. ";
  const note = make("p", "note", legend, "Darker tokens have more entropy. ", figures(detail.calibration));
  const traces = detail.traces.map((trace, index) => drawTrace(trace, detail, frames, index));
  const columns = make("div", "columns", make("div", "picture", frames, note), make("div", "", traces));
  byId("detail").replaceChildren(make("h3", "", detail.question, options), outcome, columns);
}

function listMore(matches, start) {
  const buttons = matches.slice(start, start + PAGE).map((entry) => {
    const button = make("button", "", mark(entry.correct), `${entry.qid} `, make("span", "note", entry.question));
    button.onclick = () => show(entry, button);
    return button;
  });
  if (matches.length > start + PAGE) {
    const more = make("button", "", "More…");
    more.onclick = () => (more.remove(), listMore(matches, start + PAGE));
    buttons.push(more);
  }
  byId("list").append(...buttons);
}

function refresh() {
  const words = byId("search").value.toLowerCase();
  const matches = entries
    .filter((entry) => entry.model === byId("model").value && OUTCOMES[byId("outcome").value](entry))
    .filter((entry) => `${entry.qid} ${entry.question} ${entry.category ?? ""}`.toLowerCase().includes(words));
  byId("count").textContent = `${matches.length} questions`;
  selected = null;
  byId("list").replaceChildren();
  byId("detail").replaceChildren();
  listMore(matches, 0);
  byId("list").firstChild?.click();
}

for (const model of new Set(entries.map((entry) => entry.model))) byId("model").add(new Option(model, model));
for (const id of ["model", "outcome", "search"]) byId(id).addEventListener("input", refresh);
refresh();
