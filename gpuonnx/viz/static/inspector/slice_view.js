// One slice of a tensor, with the controls that choose it.
import { button, dropdown, fill, h } from "../core/dom.js";
import { clamp, grouped, indexText } from "../core/format.js";
import { latestAnswer } from "../core/waiting.js";
import { heatmap, layersOf } from "./heatmap.js";
import { unpackPlane } from "./plane.js";

const GRACE_MS = 150; // so that dragging a slider does not flicker

/** `choice` is the tensor's [name, basis, item]. `goTo(index)` shows the slice that holds an element. */
export function sliceView(store, choice, summary) {
  const { shape, window: windowSize } = summary;
  let axes = [...summary.axes]; // the axes of the rows and of the columns, either of which may be null
  let index = [...summary.notable[0].index];
  let [isZoomed, answer] = [false, null];
  const [controls, pictures, caption] = [h("div.row.slicer"), h("div.pictures"), h("div.row.caption")];
  const element = h("div.slice-view");
  const ask = latestAnswer(store, element, GRACE_MS);
  const sizes = () => axes.map((axis) => shape[axis] ?? 1);
  const isLarge = () => sizes().some((size) => size > windowSize);

  const whole = () => ["plane", ...choice, ...axes, index.map((at, axis) => (axes.includes(axis) ? 0 : at))];

  /** The corners of the full-resolution windows of this slice that a report stores. */
  function storedCorners() {
    const key = JSON.stringify(whole());
    const questions = store.run.answers.map(([question]) => question);
    return questions
      .filter((each) => each.at(-1) && JSON.stringify(each.slice(0, -1)) === key)
      .map((each) => each.at(-1));
  }

  /** The corner of the window around the chosen element. A report moves to the nearest window that it stores. */
  function corner() {
    const place = axes.map((axis) => index[axis] ?? 0);
    const centred = sizes().map((size, at) => clamp(place[at] - windowSize / 2, 0, size - windowSize));
    const within = (start) => place.map((at, k) => clamp(at, start[k], start[k] + windowSize - 1));
    const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    const nearer = (a, b) =>
      distance(within(a), place) - distance(within(b), place) || distance(a, centred) - distance(b, centred);
    const [nearest = centred] = store.run.isOffline ? storedCorners().sort(nearer) : [];
    index = index.map((at, axis) => within(nearest)[axes.indexOf(axis)] ?? at);
    return nearest;
  }

  function zoomHint() {
    if (!store.run.isOffline) return "Click to zoom in.";
    const [stored, [tall, wide]] = [storedCorners().length, sizes().map((size) => Math.ceil(size / windowSize))];
    if (!stored) return null;
    return stored >= tall * wide ? "Click to zoom in." : "Click to zoom in to the nearest part that the report holds.";
  }

  async function load() {
    answer = null;
    const isClose = isZoomed && isLarge() && zoomHint();
    isZoomed &&= Boolean(isClose);
    const received = await ask([...whole(), isClose ? corner() : null]);
    if (!received) return;
    answer = received;
    fill(element, pictures, caption);
    draw();
  }

  function zoom(isOn, to = index) {
    [isZoomed, index] = [isOn, [...to]];
    load();
  }

  function draw() {
    if (!answer) return;
    const zoomOut = isZoomed && isLarge() && button("Whole slice", "Zoom out", () => zoom(false));
    if (answer.problem) return [fill(pictures, h("p.muted", {}, answer.problem)), fill(caption, zoomOut)];
    const plane = unpackPlane(answer);
    const [tall, wide] = plane.block;
    const isReduced = tall * wide > 1;
    const shown = [[...index], [...axes]]; // the controls may change while this is still on screen
    const indexOf = (cell) => shown[0].map((at, axis) => plane.placeOf(cell)[shown[1].indexOf(axis)] ?? at);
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
    const span = (at) => (zoomOut ? `${plane.origin[at]}:${plane.origin[at] + answer.size[at]}` : ":");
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
          `Each cell shows the ${kind} of ${grouped(tall)} × ${grouped(wide)} elements. ${zoomHint() ?? ""}`,
        ),
      zoomOut,
    );
  }

  function axisDropdown(label, at) {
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
      dropdown(label, axes[at] === null ? [[null, "none"], ...options] : options, axes[at], choose),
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
      summary.size > 1 && shape.length > 1 && [axisDropdown("Rows", 0), axisDropdown("Columns", 1)],
      others.map(slider),
    );
  }

  function goTo(element) {
    zoom(true, element);
    showControls();
  }

  showControls();
  load();
  return { controls, element, goTo, draw };
}
