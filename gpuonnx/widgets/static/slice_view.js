// One slice of a tensor, with the controls that choose it.
import { button, chooser, fill, h } from "./dom.js";
import { clamp, grouped, indexText } from "./format.js";
import { heatmap, layersOf } from "./heatmap.js";
import { unpackPlane } from "./plane.js";
import { latestAnswer } from "./store.js";

/** `choice` is the tensor's [name, basis, item]. `goTo(index)` shows the slice that holds an element. */
export function sliceView(store, choice, summary) {
  const { shape, window: side } = summary;
  let axes = [...summary.axes]; // the axes of the rows and of the columns, either of which may be null
  let index = [...summary.notable[0].index];
  let [isZoomed, answer] = [false, null];
  const [controls, pictures, caption] = [h("div.row.slicer"), h("div.pictures"), h("div.row.caption")];
  const ask = latestAnswer(store, pictures);
  const sizes = () => axes.map((axis) => shape[axis] ?? 1);
  const isLarge = () => sizes().some((size) => size > side);

  async function load() {
    const corner = sizes().map((size, at) => clamp((index[axes[at]] ?? 0) - side / 2, 0, size - side));
    const fixed = index.map((at, axis) => (axes.includes(axis) ? 0 : at));
    const received = await ask(["plane", ...choice, ...axes, fixed, isZoomed && isLarge() ? corner : null]);
    if (!received) return;
    answer = received;
    draw();
  }

  function zoom(isOn, to = index) {
    [isZoomed, index] = [isOn, [...to]];
    load();
  }

  function draw() {
    if (!answer) return;
    const whole = isZoomed && isLarge() && button("Whole slice", "Zoom out", () => zoom(false));
    if (answer.problem) return [fill(pictures, h("p.muted", {}, answer.problem)), fill(caption, whole)];
    const plane = unpackPlane(answer);
    const [tall, wide] = plane.block;
    const isReduced = tall * wide > 1;
    const indexOf = (cell) => index.map((at, axis) => plane.placeOf(cell)[axes.indexOf(axis)] ?? at);
    const cellOf = (place) =>
      place.reduce((cell, at, k) => cell * plane.width + Math.floor((at - plane.origin[k]) / plane.block[k]), 0);
    const where = h("span.where");
    const cursor = {
      cell: null,
      point(cell) {
        cursor.cell = cell ?? cellOf(axes.map((axis) => index[axis] ?? 0));
        where.textContent = shape.length ? `at ${indexText(indexOf(cursor.cell))}` : "";
        if (plane.wrong) where.append(plane.wrong[cursor.cell] ? " ✕ wrong" : " ✓ within its bound");
        for (const map of maps) map.update();
      },
      click: (cell) => (isReduced ? zoom(true, indexOf(cell)) : (index = indexOf(cell))),
    };
    const maps = layersOf(plane, summary.labels, store.palette, summary.histogram).map((layer) =>
      heatmap(plane, layer, store.palette, cursor),
    );
    cursor.point(null);
    const span = (at) => (whole ? `${plane.origin[at]}:${plane.origin[at] + answer.size[at]}` : ":");
    const slice = index.map((at, axis) => (axes.includes(axis) ? span(axes.indexOf(axis)) : at));
    const kind = summary.differing ? "worst" : "largest";
    fill(
      pictures,
      maps.map((map) => map.element),
    );
    fill(
      caption,
      shape.length > 0 && h("span.slice", {}, `Slice ${indexText(slice)}`),
      where,
      isReduced &&
        h(
          "span.muted",
          {},
          `Each cell shows the ${kind} of ${grouped(tall)} × ${grouped(wide)} elements. Click to zoom in.`,
        ),
      whole,
    );
  }

  function axisChooser(label, at) {
    const options = shape.map((size, axis) => [axis, `axis ${axis} (${grouped(size)})`]);
    const choose = (axis) => {
      axes = axes.map((old, k) => (k === at ? axis : old === axis ? axes[at] : old));
      showControls();
      zoom(false);
    };
    return h(
      "label",
      {},
      label,
      chooser(label, axes[at] === null ? [[null, "none"], ...options] : options, axes[at], choose),
    );
  }

  function slider(axis) {
    const range = { min: 0, max: shape[axis] - 1, value: index[axis] };
    const move = ({ target }) => {
      if (target.value === "") return;
      index[axis] = clamp(Math.round(Number(target.value)), 0, range.max);
      for (const input of inputs) input.value = index[axis];
      load();
    };
    const inputs = ["range", "number"].map((type) =>
      h("input", {
        type,
        ...range,
        oninput: move,
        "aria-label": `Axis ${axis} ${type === "range" ? "slider" : "index"}`,
      }),
    );
    return h("label", {}, `axis ${axis}`, inputs, h("span.muted", {}, `of ${grouped(shape[axis])}`));
  }

  function showControls() {
    const others = shape.map((_, axis) => axis).filter((axis) => !axes.includes(axis) && shape[axis] > 1);
    fill(
      controls,
      summary.size > 1 && shape.length > 1 && [axisChooser("Rows", 0), axisChooser("Columns", 1)],
      others.map(slider),
    );
  }

  function goTo(element) {
    zoom(true, element);
    showControls();
  }

  showControls();
  load();
  return { controls, element: h("div.slice-view", {}, pictures, caption), goTo, draw };
}
