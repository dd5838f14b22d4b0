// How a tensor's values are spread: bars for the provider's, an outline for the CPU's.
import { stroke, autoCanvas, drawText } from "../core/canvas.js";
import { numberText } from "../core/format.js";

const AXIS_HEIGHT = 15;

export function histogram(store, { low, high, counts }) {
  return autoCanvas("histogram", "Histogram of the values", (context, width, height) => {
    const { palette } = store;
    const [bars, outline] = counts;
    const [base, pitch] = [height - AXIS_HEIGHT, width / bars.length];
    const most = Math.log1p(Math.max(1, ...counts.flat())); // on a log scale, a lone outlier still has a bar
    const y = (number) => base - (Math.log1p(number) / most) * (base - 3);
    context.fillStyle = palette.ok;
    context.globalAlpha = 0.55;
    bars.forEach((number, at) => context.fillRect(at * pitch + 0.5, y(number), pitch - 1, base - y(number)));
    context.globalAlpha = 1;
    stroke(context, palette.text, 1, () =>
      outline?.forEach((number, at) => [at, at + 1].forEach((edge) => context.lineTo(edge * pitch, y(number)))),
    );
    const note = (text, x, align) => drawText(context, text, x, height - 6, { colour: palette.muted, size: 10, align });
    note(numberText(low, 3), 0, "left");
    note(numberText(high, 3), width, "right");
  });
}
