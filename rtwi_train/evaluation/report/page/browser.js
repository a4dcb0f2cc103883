// The list of questions and its controls. What is shown is kept in the address, so that it can be linked and reloaded.
const evaluated = JSON.parse(byId("models").textContent);
const allEntries = JSON.parse(byId("entries").textContent);
const models = new Map(evaluated.map((model) => [model.name, model]));
const inOrder = new Intl.Collator("en", { numeric: true }).compare;
// Training may ask a question at several steps.
const keyOf = (entry) => (isSet(entry.step) ? `step ${entry.step}: ${entry.qid}` : entry.qid);
// By model, and then by key.
const entries = new Map(
  [...Map.groupBy(allEntries, (entry) => entry.model)].map(([name, ofModel]) => [
    name,
    new Map(ofModel.map((entry) => [keyOf(entry), entry]).sort(([one], [other]) => inOrder(one, other))),
  ]),
);
// `other` is the same question's entry for the model that is compared with.
const FILTERS = {
  all: { label: "all questions", test: () => true },
  fixed: { label: "fixed: wrong, now right", test: (entry, other) => entry.correct && other?.correct === false },
  broken: { label: "broken: right, now wrong", test: (entry, other) => entry.correct === false && other?.correct },
  wrong: { label: "wrong vote", test: (entry) => entry.correct === false },
  right: { label: "right vote", test: (entry) => entry.correct },
  mixed: { label: "right and wrong traces", test: (entry) => entry.right > 0 && entry.right < entry.traces },
};
const state = { model: "", against: "", show: "all", search: "", question: "" };
let drawing = 0; // counts the questions asked for, so that a slow one cannot replace a later one

const otherEntry = (key) => entries.get(state.against)?.get(key);
const passes = (filter, entry) => FILTERS[filter].test(entry, otherEntry(keyOf(entry)));
const isExact = (entry) => entry.qid.trim() === state.search.trim();

function filtersOnOffer() {
  if (!models.has(state.model)) return ["all", "mixed"];
  return Object.keys(FILTERS).filter((name) => state.against || !["fixed", "broken"].includes(name));
}

/** An exact id comes first, whatever the filter. */
function matches() {
  const words = state.search.toLowerCase().split(/\s+/);
  const all = [...entries.get(state.model).values()];
  const hasWords = (entry) => {
    const text = `${keyOf(entry)} ${entry.question} ${entry.category ?? ""}`.toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const others = all.filter((entry) => !isExact(entry) && passes(state.show, entry) && hasWords(entry));
  return [...all.filter(isExact), ...others];
}

function setOptions(id, pairs, value) {
  const options = document.createDocumentFragment();
  for (const [key, label] of pairs) options.append(new Option(label, key));
  byId(id).replaceChildren(options);
  byId(id).value = value;
}

function drawControls() {
  const others = models.has(state.model) ? [...models.keys()].filter((name) => name !== state.model) : [];
  if (!others.includes(state.against)) state.against = "";
  if (!filtersOnOffer().includes(state.show)) state.show = "all";
  const all = [...entries.get(state.model).values()];
  const labelled = (name) => [name, `${FILTERS[name].label} (${all.filter((entry) => passes(name, entry)).length})`];
  setOptions(
    "model",
    [...entries.keys()].map((name) => [name, name]),
    state.model,
  );
  setOptions("against", [["", "nothing"], ...others.map((name) => [name, name])], state.against);
  setOptions("show", filtersOnOffer().map(labelled), state.show);
  byId("against").parentElement.hidden = !others.length;
  byId("search").value = state.search;
}

function listLine(entry) {
  const before = otherEntry(keyOf(entry));
  return `${before && tick(before.correct) ? `${tick(before.correct)}→` : ""}${tick(entry.correct)} ${keyOf(entry)}  ${entry.question}`;
}

/** With no question chosen, the first that matches is opened. */
function drawList() {
  const listed = matches();
  state.question ||= listed.length ? keyOf(listed[0]) : "";
  setOptions(
    "list",
    listed.map((entry) => [keyOf(entry), listLine(entry)]),
    state.question,
  );
  listed.forEach((entry, at) => byId("list").options[at].classList.toggle("wrong", entry.correct === false));
  byId("count").textContent = counted(listed.length, "question");
}

const address = () => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;

async function showQuestion() {
  const ticket = ++drawing;
  const sides = [state.against, state.model]
    .filter(Boolean)
    .map((name) => ({ name, model: models.get(name), entry: entries.get(name).get(state.question) }));
  const missing = state.question ? `${state.model} has no question ${state.question}.` : "No question matches.";
  const content = sides.some((side) => side.entry) ? await drawQuestion(sides, address()) : note(missing);
  if (ticket === drawing) byId("detail").replaceChildren(content);
}

function draw() {
  drawControls();
  drawList();
  return showQuestion();
}

function change(changes) {
  Object.assign(state, changes);
  draw();
  history.replaceState(null, "", address());
}

/** The open question stays open, unless the new choice is of another set of questions, as training's is. */
function changeModel(model) {
  const question = models.has(model) && models.has(state.model) ? state.question : "";
  change({ model, against: models.get(model)?.reference ?? "", question });
}

function goTo(section) {
  byId(section).scrollIntoView();
  byId(section === "questions" ? "list" : section).focus({ preventScroll: true });
}

async function openAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const main = evaluated.findLast((model) => model.leading && !model.control) ?? evaluated[0];
  const named = entries.has(given.get("model"));
  for (const name of Object.keys(state)) state[name] = given.get(name) ?? "";
  if (!named) Object.assign(state, { model: main?.name ?? [...entries.keys()][0], against: main?.reference ?? "" });
  await draw();
  if (given.has("question")) goTo("questions");
}

for (const button of document.querySelectorAll("nav button")) button.onclick = () => goTo(button.value);
if (entries.size) {
  byId("model").onchange = ({ target }) => changeModel(target.value);
  byId("against").onchange = ({ target }) => change({ against: target.value });
  byId("show").onchange = ({ target }) => change({ show: target.value, question: "" });
  byId("search").oninput = ({ target }) => change({ search: target.value, question: "" });
  byId("list").onchange = ({ target }) => {
    state.question = target.value;
    showQuestion();
    history.replaceState(null, "", address());
  };
  addEventListener("hashchange", openAddress);
  openAddress();
}
