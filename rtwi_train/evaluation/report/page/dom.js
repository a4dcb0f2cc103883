// Building elements, and reading the embedded data. Text from models and data reaches the page only as text nodes.
const byId = (id) => document.getElementById(id);
const isSet = (value) => value !== null && value !== undefined;

/** An element. Children may be nested in arrays; null, undefined and false are left out. */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat(Infinity)) if (isSet(child) && child !== false) element.append(child);
  return element;
}

const note = (...children) => make("p", "note", children);
const tag = (text, className = "") => make("span", `tag ${className}`, text);
const tick = (correct) => (isSet(correct) ? (correct ? "✓" : "✗") : "");
const mark = (correct) => isSet(correct) && make("b", correct ? "right" : "wrong", `${tick(correct)} `);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const fixed = (value, decimals = 3) => value.toFixed(decimals).replace(/^-(?=[0.]*$)/, "");
const signed = (value) => (value > 0 ? "+" : "") + fixed(value);
const sum = (values) => values.reduce((total, value) => total + value, 0);

function drawTable(className, header, rows) {
  const drawRow = (cells, cellTag) =>
    make(
      "tr",
      "",
      cells.map((cell) => make(cellTag, "", cell)),
    );
  return make(
    "div",
    "scroll",
    make(
      "table",
      className,
      drawRow(header, "th"),
      rows.map((row) => drawRow(row, "td")),
    ),
  );
}

function picture(blob, className, alt) {
  return Object.assign(make("img", className), { src: `data:image/jpeg;base64,${byId(blob).textContent}`, alt });
}

async function unpack(blob) {
  const bytes = Uint8Array.from(atob(byId(blob).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
