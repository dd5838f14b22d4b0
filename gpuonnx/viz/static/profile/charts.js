// The profile's charts. Each marks the selected node, and a click selects one.
import { stroke, autoCanvas, drawText } from "../core/canvas.js";
import { button, dropdown, fill, h, swatch } from "../core/dom.js";
import { clamp, numberText, sizeText } from "../core/format.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [84, 14, 12, 22];
const MARKER_RADIUS = 9; // pixels
const MAX_LABELS = 14;
const ZOOM_LEVELS = [1000, 200, 40];
// The lane, colour and label of each kind of bar. Later ones are drawn over earlier ones.
const BARS = {
  host: [0, "edge", "shapes"],
  driving: [0, "line", "driving the GPU"],
  cpu: [0, "inherited", "on the CPU"],
  upload: [1, "overflow", "upload"],
  download: [1, "mismatch", "download"],
  gpu: [2, "ok", "on the GPU"],
};
const KINDS = { input: "inherited", activation: "ok", scratch: "mismatch", staging: "overflow" };

/** The part of the axis that is shown: all of it, or `store.nodesShown` nodes around the selected one. */
function rangeOf(store, { end, spanOf }) {
  const { node, nodes, nodesShown } = store;
  if (!node || nodesShown >= nodes.length) return [0, end || 1];
  const first = clamp(node.at - nodesShown / 2, 0, nodes.length - nodesShown);
  return [spanOf(first)[0], first + nodesShown < nodes.length ? spanOf(first + nodesShown)[0] : end];
}

/** `model()` gives the title, legend, axis and marker. Its `paint` draws boxes in units of that axis and of the height. */
function chart(store, name, model) {
  let marked = null; // where the marker is drawn
  const head = h("div.row.chart-head");
  const { canvas, repaint } = autoCanvas(`chart.${name}`, name, (context, width, height) => {
    const { palette } = store;
    const drawn = model();
    const { axis, rows, paint, spanOf, marker } = drawn;
    const [start, end] = rangeOf(store, drawn);
    // On whole pixels: a blurred edge would show the layer beneath it, as waste that is not there.
    const snap = (value) => Math.round(value * devicePixelRatio) / devicePixelRatio;
    const x = (value) => snap(LEFT + (width - LEFT - RIGHT) * clamp((value - start) / (end - start), 0, 1));
    const y = (share) => snap(height - BOTTOM - (height - TOP - BOTTOM) * share);
    const box = (colour, from, to, low, high) => {
      if (to < start || from > end) return;
      context.fillStyle = palette[colour];
      context.fillRect(x(from), y(high), Math.max(1, x(to) - x(from)), Math.max(1, y(low) - y(high)));
    };
    paint(box);
    marked = marker && start <= marker.at && marker.at <= end && [x(marker.at), y(marker.share) - 4];
    if (marked) drawText(context, "▼", ...marked, { colour: palette.text, align: "center" });
    const muted = (align) => ({ colour: palette.muted, align });
    for (const [text, share] of rows) drawText(context, text, LEFT - 8, y(share), muted("right"));
    drawText(context, numberText(start), LEFT, height - 10, muted("left"));
    const room = width - LEFT - RIGHT - 2 * context.measureText(`${numberText(end)}  `).width;
    if (context.measureText(axis).width < room)
      drawText(context, axis, (LEFT + width - RIGHT) / 2, height - 10, muted("center"));
    drawText(context, numberText(end), width - RIGHT, height - 10, muted("right"));
    const span = store.node && spanOf(store.node.at);
    if (span)
      stroke(context, palette.text, 1, () => context.rect(x(span[0]), y(1), x(span[1]) - x(span[0]), y(0) - y(1)));
  });
  canvas.onclick = (event) => {
    const drawn = model();
    const [start, end] = rangeOf(store, drawn);
    const isOnMarker = marked && Math.hypot(event.offsetX - marked[0], event.offsetY - marked[1]) <= MARKER_RADIUS;
    const place = start + ((end - start) * (event.offsetX - LEFT)) / (canvas.clientWidth - LEFT - RIGHT);
    const at = drawn.nodeAt(isOnMarker ? drawn.marker.at : place);
    store.select(store.nodes[clamp(at, 0, store.nodes.length - 1)] ?? null);
  };
  store.on("select theme policy zoom", repaint);
  store.on("load policy", () => {
    const { title, legend, link } = model();
    const key = ([colour, label]) => h("span.muted", {}, swatch(`var(--gx-${colour})`), label);
    fill(head, h("b", {}, title), legend.map(key), link);
  });
  /** For scripts that drive the page. */
  canvas.locateMarker = () => marked && { x: marked[0], y: marked[1] };
  return h("div", {}, head, canvas);
}

export function laneChart(store) {
  return chart(store, "lanes", () => {
    const { axis, bars } = store.run.lanes;
    const kinds = Object.entries(BARS).filter(([kind]) => bars.some((bar) => bar[0] === kind));
    const end = bars.reduce((most, [, , start, width]) => Math.max(most, start + width), 0);
    const last = store.nodes.length - 1; // the download of the outputs, which has no bar of its own
    const download = bars.reduce((least, [, at, start]) => (at === last ? Math.min(least, start) : least), end);
    const nodeBars = [...bars.slice(0, last), ["host", last, download, end - download]];
    return {
      title: "Lanes",
      legend: kinds.map(([, [, colour, label]]) => [colour, label]),
      axis,
      end,
      rows: ["CPU", "copies", "GPU"].map((lane, at) => [lane, 1 - (at + 0.5) / 3]),
      paint(box) {
        for (const [kind, [lane, colour]] of kinds) {
          const [low, high] = { upload: [0.5, 0.9], download: [0.1, 0.5] }[kind] ?? [0.1, 0.9];
          for (const [, , start, width] of bars.filter((bar) => bar[0] === kind))
            box(colour, start, start + width, 1 - (lane + high) / 3, 1 - (lane + low) / 3);
        }
      },
      spanOf: (at) => [nodeBars[at][2], nodeBars[at][2] + nodeBars[at][3]],
      nodeAt: (time) => nodeBars.findLast((bar) => bar[2] <= time)?.[1] ?? 0,
    };
  });
}

const byNode = (store) => ({
  axis: "nodes, in running order",
  end: store.nodes.length,
  spanOf: (at) => [at, at + 1],
  nodeAt: Math.floor,
});

export function memoryChart(store) {
  return chart(store, "memory", () => {
    const { policy, stacks, peak, peak_live: live, peak_reserved: top, baseline: floor } = store.policy;
    const share = (bytes) => Math.max(0, bytes - floor) / (top - floor || 1);
    const legend = [
      ["ok", floor ? "live, above the weights" : "live"],
      ["inherited", "rounding waste"],
      ["line", "idle in the pool"],
    ];
    const paint = (box) => {
      for (const depth of [3, 2, 1]) {
        const height = (stack) => share(stack.slice(0, depth).reduce((a, b) => a + b));
        stacks.forEach((stack, at) => box(legend[depth - 1][0], at, at + 1, 0, height(stack)));
      }
    };
    const rows = [0, 0.5, 1].map((part) => [sizeText(Math.round(floor + part * (top - floor))), part]);
    const node = store.nodes[peak];
    const link = button(`▼ peak: ${sizeText(live)} live, at ${node.name}`, "Select the peak", () => store.select(node));
    const marker = { at: peak + 0.5, share: share(live) };
    return { ...byNode(store), title: `Memory: ${policy}`, legend, link, marker, rows, paint };
  });
}

export function lifetimeChart(store) {
  return chart(store, "lifetimes", () => {
    const { policy, places } = store.policy;
    const lifetimes = store.run.lifetimes
      .map((lifetime, at) => [...places[at], ...lifetime])
      .filter((lifetime) => KINDS[lifetime[3]]);
    // Rows are equally tall, or a few large buffers would hide all the others.
    const buffers = [...new Map(lifetimes.map(([buffer, reserved]) => [buffer, reserved]))].sort((a, b) => a[1] - b[1]);
    const rowOf = new Map(buffers.map(([buffer], row) => [buffer, row]));
    const paint = (box) => {
      for (const [buffer, , , kind, , birth, death] of lifetimes) {
        const row = rowOf.get(buffer);
        box(KINDS[kind], birth + 0.05, death + 0.95, (row + 0.1) / buffers.length, (row + 0.9) / buffers.length);
      }
    };
    const legend = Object.entries(KINDS).map(([kind, colour]) => [colour, kind]);
    const every = Math.ceil(buffers.length / MAX_LABELS);
    const rows = buffers
      .map(([, reserved], row) => [sizeText(reserved), (row + 0.5) / buffers.length])
      .filter((_, row) => (buffers.length - 1 - row) % every === 0);
    return { ...byNode(store), title: `A row for each run-time buffer: ${policy}`, legend, rows, paint };
  });
}

export function zoomDropdown(store, nodeCount) {
  const near = ZOOM_LEVELS.filter((nodesShown) => nodesShown < nodeCount);
  const options = [[Infinity, "Whole run"], ...near.map((nodesShown) => [nodesShown, `${nodesShown} nearest nodes`])];
  const choose = (nodesShown) => {
    store.nodesShown = nodesShown;
    store.emit("zoom");
  };
  return near.length > 0 && dropdown("Zoom", options, store.nodesShown, choose);
}
