// Pan and zoom over a canvas.
import { clamp } from "../core/format.js";

const DRAG_THRESHOLD = 4;

export class Camera {
  x = 0; // the graph coordinates of the canvas's centre
  y = 0;
  zoom = 1;

  constructor(canvas, onmove, onclick) {
    Object.assign(this, { canvas, onmove });
    let drag = null;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      drag = { from: [event.clientX, event.clientY], x: this.x, y: this.y, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!drag) return;
      const [across, down] = [event.clientX - drag.from[0], event.clientY - drag.from[1]];
      drag.hasMoved ||= Math.hypot(across, down) > DRAG_THRESHOLD;
      if (drag.hasMoved) this.moveTo(drag.x - across / this.zoom, drag.y - down / this.zoom);
    });
    canvas.addEventListener("pointerup", (event) => {
      if (drag && !drag.hasMoved) onclick(this.pointAt(event));
      drag = null;
    });
    canvas.addEventListener("pointercancel", () => (drag = null));
    const wheel = (event) => {
      const isZoom = event.ctrlKey || event.metaKey; // a pinch arrives as this too
      if (!isZoom && !canvas.matches(":focus")) return; // until the graph is clicked, the wheel scrolls the page
      event.preventDefault();
      const [across, down] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? 30 : 1));
      if (isZoom) this.zoomBy(Math.exp(-clamp(down, -30, 30) / 120), this.pointAt(event));
      else this.moveTo(this.x + across / this.zoom, this.y + down / this.zoom);
    };
    canvas.addEventListener("wheel", wheel, { passive: false });
  }

  /** The visible rectangle, in the graph's units. */
  get viewport() {
    const [width, height] = [this.canvas.clientWidth / this.zoom, this.canvas.clientHeight / this.zoom];
    return { left: this.x - width / 2, top: this.y - height / 2, width, height, zoom: this.zoom };
  }

  pointAt({ offsetX, offsetY }) {
    return { x: this.viewport.left + offsetX / this.zoom, y: this.viewport.top + offsetY / this.zoom };
  }

  moveTo(x, y) {
    Object.assign(this, { x, y });
    this.onmove();
  }

  zoomBy(factor, fixed = this) {
    const zoom = clamp(this.zoom * factor, Math.min(this.zoom, 0.01), 3);
    const kept = this.zoom / zoom;
    this.zoom = zoom;
    this.moveTo(fixed.x + (this.x - fixed.x) * kept, fixed.y + (this.y - fixed.y) * kept);
  }

  zoomThatFits({ width, height }) {
    return Math.min(this.canvas.clientWidth / width, this.canvas.clientHeight / height, 1);
  }

  /** Centres on `box`, clamped so that as little as possible outside `whole` is visible. */
  centre(box, whole) {
    const { width, height } = this.viewport;
    const within = (middle, seen, size) => (size <= seen ? size / 2 : clamp(middle, seen / 2, size - seen / 2));
    this.moveTo(
      within(box.left + box.width / 2, width, whole.width),
      within(box.top + box.height / 2, height, whole.height),
    );
  }

  contains({ left, top, width, height }) {
    const { viewport } = this;
    return (
      left >= viewport.left &&
      top >= viewport.top &&
      left + width <= viewport.left + viewport.width &&
      top + height <= viewport.top + viewport.height
    );
  }
}
