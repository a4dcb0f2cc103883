// One turn of a trace: its text, shaded by entropy, and what its calls gave back.

/** Neighbouring tokens of one shade share an element, since a trace can have tens of thousands. */
function drawText(turn) {
  const characters = Array.from(turn.text ?? "");
  const lengths = turn.token_lengths ?? [];
  let start = 0;
  const runs = Array.from(turn.shades.matchAll(/(.)\1*/g), ({ 0: shades, index }) => {
    const end = start + sum(lengths.slice(index, index + shades.length));
    // The RTWI authors' files have entropies, but no text.
    const text = lengths.length ? characters.slice(start, end).join("") : "·".repeat(shades.length);
    start = end;
    if (shades[0] === "0") return text;
    const run = make("span", "", text);
    run.style.background = `rgb(255 120 0 / ${shades[0] * 10}%)`;
    return run;
  });
  return make("div", "turn", runs, characters.slice(start).join(""));
}

function drawCrop(crop, detail, blobs) {
  const name = `crop ${crop.slice(1).join(", ")}`;
  if (detail.control === "crop-withheld") return make("div", "crop blank", "Withheld: the model saw plain grey");
  return blobs.crops[crop] ? picture(blobs.crops[crop], "crop", name) : note(name);
}

const drawResult = (label, text) => make("div", "result", make("b", "", `${label} `), text);

/** The results of the user's tools include their errors. */
function drawResults(turn, unread) {
  if (!turn.results?.length) return (turn.errors ?? []).map((error) => drawResult("Error:", error));
  const texts = turn.results.filter(isSet).map((text) => drawResult("Tool:", text));
  return [texts, unread && note("The model never read these results: they did not fit in its token limit.")];
}

function drawTurn(turn, trace, detail, blobs) {
  const unread = turn === trace.turns.at(-1) && trace.stop === "token_limit";
  return [
    drawTurnPay(turn, trace.scoring),
    drawText(turn),
    cropsOf(turn).map((crop) => drawCrop(crop, detail, blobs)),
    drawResults(turn, unread),
    turn.other_images > 0 && note(`A tool returned ${counted(turn.other_images, "image")} that traces do not store.`),
  ];
}
