// The profile's charts. Each marks the selected node, and a click selects one.
import { stroke, surface, write } from "./canvas.js";
import { clamp, numberText, sizeText } from "./format.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [84, 14, 26, 22];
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

/** `model()` gives the title, legend and axis. Its `paint` draws boxes in units of that axis and of the height. */
function chart(store, name, model) {
  const { canvas, repaint } = surface(`chart.${name}`, name, (context, width, height) => {
    const { palette } = store;
    const { title, legend, axis, end, rows, paint, spanOf } = model();
    const x = (value) => LEFT + ((width - LEFT - RIGHT) * value) / (end || 1);
    const y = (share) => height - BOTTOM - (height - TOP - BOTTOM) * share;
    const box = (colour, from, to, low, high, least = 1) => {
      context.fillStyle = palette[colour];
      context.fillRect(x(from), y(high), Math.max(least, x(to) - x(from)), Math.max(0.6, y(low) - y(high)));
    };
    paint(box, (at, share) => {
      write(context, "▼", x(at), y(share) - 4, { colour: palette.mismatch, align: "center" });
    });
    write(context, title, 12, 10, { colour: palette.text, bold: true, size: 12 });
    let left = 30 + context.measureText(title).width;
    for (const [colour, label] of legend) {
      Object.assign(context, { fillStyle: palette[colour] }).fillRect(left, 5, 10, 10);
      write(context, label, left + 14, 10, { colour: palette.muted });
      left += 26 + context.measureText(label).width;
    }
    const muted = (align) => ({ colour: palette.muted, align });
    for (const [text, share] of rows) write(context, text, LEFT - 8, y(share), muted("right"));
    write(context, "0", LEFT, height - 10, muted("left"));
    write(context, axis, (LEFT + width) / 2, height - 10, muted("center"));
    write(context, numberText(end), width - RIGHT, height - 10, muted("right"));
    const span = store.node && spanOf(store.node.at);
    if (span) stroke(context, palette.text, 1, () => context.rect(x(span[0]), y(1), x(span[1]) - x(span[0]), y(0) - y(1)));
  });
  canvas.onclick = (event) => {
    const { end, nodeAt } = model();
    const at = nodeAt((end * (event.offsetX - LEFT)) / (canvas.clientWidth - LEFT - RIGHT));
    store.select(store.nodes[clamp(at, 0, store.nodes.length - 1)] ?? null);
  };
  store.on("select theme policy", repaint);
  return canvas;
}

export function laneChart(store) {
  return chart(store, "lanes", () => {
    const { axis, bars } = store.run.lanes;
    const kinds = Object.entries(BARS).filter(([kind]) => bars.some((bar) => bar[0] === kind));
    const turn = (at) => bars.find((bar) => bar[1] === at);
    const turns = bars.filter(([kind]) => BARS[kind][0] === 0 || (!store.run.timed && kind === "gpu"));
    return {
      title: "Lanes",
      legend: kinds.map(([, [, colour, label]]) => [colour, label]),
      axis,
      end: bars.reduce((most, [, , start, width]) => Math.max(most, start + width), 0),
      rows: ["CPU", "copies", "GPU"].map((lane, at) => [lane, 1 - (at + 0.5) / 3]),
      paint(box) {
        for (const [kind, [lane, colour]] of kinds) {
          const [low, high] = { upload: [0.5, 0.9], download: [0.1, 0.5] }[kind] ?? [0.1, 0.9];
          for (const [, , start, width] of bars.filter((bar) => bar[0] === kind))
            box(colour, start, start + width, 1 - (lane + high) / 3, 1 - (lane + low) / 3);
        }
      },
      spanOf: (at) => turn(at) && [turn(at)[2], turn(at)[2] + turn(at)[3]],
      nodeAt: (time) => turns.findLast((bar) => bar[2] <= time)?.[1] ?? 0,
    };
  });
}

const byNode = (store) => ({
  axis: "nodes, in running order",
  end: store.nodes.length + 1,
  spanOf: (at) => [at, at + 1],
  nodeAt: Math.floor,
});

export function memoryChart(store) {
  return chart(store, "memory", () => {
    const { policy, stacks, peak, peak_live: live, peak_reserved: top } = store.policy;
    const weights = store.run.lifetimes.reduce((sum, [, kind, bytes]) => sum + (kind === "weight" ? bytes : 0), 0);
    const floor = weights > top / 2 && weights < top ? weights : 0; // or they would flatten all else
    const share = (bytes) => Math.max(0, bytes - floor) / (top - floor || 1);
    const legend = [
      ["ok", floor ? "live, above the weights" : "live"],
      ["inherited", "rounding waste"],
      ["line", "idle in the pool"],
      ["mismatch", `peak: ${sizeText(live)} live`],
    ];
    const paint = (box, mark) => {
      for (const depth of [3, 2, 1]) {
        const height = (stack) => share(stack.slice(0, depth).reduce((a, b) => a + b));
        stacks.forEach((stack, at) => box(legend[depth - 1][0], at, at + 1.02, 0, height(stack)));
      }
      mark(peak + 0.5, share(live));
    };
    const rows = [0, 0.5, 1].map((part) => [sizeText(floor + part * (top - floor)), part]);
    return { ...byNode(store), title: `Memory: ${policy}`, legend, rows, paint };
  });
}

export function lifetimeChart(store) {
  return chart(store, "lifetimes", () => {
    const { policy, places } = store.policy;
    const stays = store.run.lifetimes.map((stay, at) => [...places[at], ...stay]).filter((stay) => KINDS[stay[3]]);
    const floors = new Map();
    let total = 0;
    for (const [buffer, reserved] of stays.sort((a, b) => b[1] - a[1])) {
      if (!floors.has(buffer)) floors.set(buffer, (total += reserved) - reserved);
    }
    const paint = (box) => {
      for (const [buffer, , , kind, bytes, birth, death] of stays) {
        const low = floors.get(buffer) / total;
        box(KINDS[kind], birth + 0.05, death + 0.95, low, low + (0.94 * bytes) / total);
      }
    };
    const legend = Object.entries(KINDS).map(([kind, colour]) => [colour, kind]);
    const rows = [0, 0.5, 1].map((part) => [sizeText(part * total), part]);
    return { ...byNode(store), title: `Run-time buffers, stacked by size: ${policy}`, legend, rows, paint };
  });
}
