// A question's images, with the boxes that its traces zoomed into.

const BOX_LEGEND =
  "A box is green where most of its traces are right, orange where most are wrong, and else blue. A gold box is dashed.";

/** Each crop is the number of its image, then its box. */
const cropsOf = (turn) => (turn.boxes ?? []).map((box, index) => [turn.box_images?.[index] ?? 0, ...box]);

function drawBox([x1, y1, x2, y2], [width, height], className) {
  const box = make("div", `box ${className}`);
  box.style.left = `${(100 * x1) / width}%`;
  box.style.top = `${(100 * y1) / height}%`;
  box.style.width = `${(100 * (x2 - x1)) / width}%`;
  box.style.height = `${(100 * (y2 - y1)) / height}%`;
  return box;
}

/** Each distinct crop, with the traces that asked for it. */
function sharedCrops(traces) {
  const shared = new Map();
  for (const trace of traces) {
    for (const crop of trace.turns.flatMap(cropsOf)) {
      if (!shared.has(String(crop))) shared.set(String(crop), { crop, traces: new Set() });
      shared.get(String(crop)).traces.add(trace);
    }
  }
  return [...shared.values()].map(({ crop, traces }) => ({ crop, traces: [...traces] }));
}

/** How many more of the traces are right than wrong. */
const lead = (traces) => sum(traces.map((trace) => (isSet(trace.correct) ? (trace.correct ? 1 : -1) : 0)));

function drawSharedBox({ crop, traces }, size) {
  const box = drawBox(crop.slice(1), size, ["wrong", "even", "right"][Math.sign(lead(traces)) + 1]);
  const counts = [true, false, null]
    .map((outcome) => [traces.filter((trace) => trace.correct === outcome).length, tick(outcome)])
    .filter(([count]) => count);
  if (traces.length > 1)
    box.append(make("span", crop[2] < size[1] / 10 ? "below" : "", counts.map((pair) => pair.join("")).join(" ")));
  box.title = `Traces ${traces.map((trace) => `#${trace.idx}`).join(", ")}`;
  return box;
}

/** A reader must not take the model to have seen all that the report shows. */
function resolutionNote(model, images) {
  if (!model?.max_pixels || images.every(({ size }) => size[0] * size[1] <= model.max_pixels)) return null;
  const crops = model.crop_max_pixels ? `, and ${model.crop_max_pixels.toLocaleString("en")} of a crop` : "";
  return note(`The model saw at most ${counted(model.max_pixels, "pixel")} of an image${crops}.`);
}

/** Returns the element, and a function that lights one trace's boxes, or none. */
function drawImages(detail, images, model) {
  if (!images.length) return { element: note("No image."), light: () => {} };
  const frames = images.map(({ blob, size }, number) => {
    const frame = make("div", "frame", picture(blob, "", `image ${number}`));
    frame.style.setProperty("--aspect", size[0] / size[1]);
    return frame;
  });
  frames[0].append(...detail.goldBoxes.map((box) => drawBox(box, images[0].size, "gold")));
  // Where boxes nearly coincide, the most visited lies on top, and then one with the commoner outcome.
  const commoner = Math.sign(lead(detail.traces));
  const crops = sharedCrops(detail.traces)
    .filter(({ crop }) => crop[0] < images.length)
    .sort(
      (one, other) => one.traces.length - other.traces.length || commoner * (lead(one.traces) - lead(other.traces)),
    );
  const boxes = crops.map((shared) =>
    frames[shared.crop[0]].appendChild(drawSharedBox(shared, images[shared.crop[0]].size)),
  );
  return {
    element: make("div", "picture", make("div", "frames", frames), resolutionNote(model, images)),
    light: (trace) => boxes.forEach((box, index) => box.classList.toggle("lit", crops[index].traces.includes(trace))),
  };
}
