// A canvas that tracks its CSS size and the device pixel ratio, and paints at most once a frame.
import { h } from "./dom.js";
import { SANS } from "./theme.js";

/** `paint(context, width, height)` works in CSS pixels. */
export function autoCanvas(className, label, paint) {
  const canvas = h(`canvas.${className}`, { role: "img", "aria-label": label });
  let isDue = false;
  const draw = () => {
    isDue = false;
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width || !height) return;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const context = canvas.getContext("2d");
    context.scale(canvas.width / width, canvas.height / height);
    context.textBaseline = "middle";
    paint(context, width, height);
  };
  new ResizeObserver(draw).observe(canvas);
  const repaint = () => {
    if (!isDue) requestAnimationFrame(draw);
    isDue = true;
  };
  return { canvas, repaint };
}

/** Text wider than `room` is truncated at its start, since the end of a name is the most specific part. */
export function drawText(context, text, x, y, { colour, size = 11, bold = false, align = "left", room = Infinity }) {
  context.font = `${bold ? 600 : 400} ${size}px ${SANS}`;
  context.fillStyle = colour;
  context.textAlign = align;
  let shown = text;
  for (let kept = text.length, width; kept > 1 && (width = context.measureText(shown).width) > room;) {
    kept = Math.max(1, Math.min(kept - 1, Math.floor((kept * room) / width)));
    shown = `…${text.slice(-kept)}`;
  }
  context.fillText(shown, x, y);
}

export function stroke(context, colour, width, trace) {
  context.beginPath();
  trace();
  context.strokeStyle = colour;
  context.lineWidth = width;
  context.stroke();
}
