// The whole graph in a narrow strip, with the viewport framed. A click or a drag moves there.
import { stroke, autoCanvas } from "../core/canvas.js";
import { isCulprit } from "../core/theme.js";

const MARGIN = 4;

export function minimap(store, camera, sceneOf) {
  let place = null;
  const { canvas, repaint } = autoCanvas("minimap", "Minimap", (context, width, height) => {
    const { root, items } = sceneOf();
    // Graphs are tall and thin, so the two directions have their own scales.
    const down = Math.min((height - 2 * MARGIN) / root.height, 0.25);
    const across = Math.min((width - 2 * MARGIN) / root.width, 0.15);
    place = { across, down, left: (width - root.width * across) / 2, top: (height - root.height * down) / 2 };
    const rectangle = (box, minSize) => [
      place.left + box.left * across,
      place.top + box.top * down,
      Math.max(box.width * across, minSize),
      Math.max(box.height * down, minSize),
    ];
    const leaves = items.filter((item) => !item.isOpen);
    const culprits = leaves.filter((item) => item.nodes.some((node) => isCulprit(node.verdict)));
    const paintItem = (item, alpha, minSize) => {
      context.globalAlpha = alpha;
      context.fillStyle = item.look?.solid ?? item.look?.line ?? store.palette.edge;
      context.fillRect(...rectangle(item, minSize));
    };
    for (const item of leaves) paintItem(item, 0.6, 1);
    for (const item of culprits) paintItem(item, 1, 5);
    context.globalAlpha = 1;
    const [left, top, wide, tall] = rectangle(camera.viewport, 4);
    const [x, y] = [Math.max(left, 1), Math.max(top, 1)];
    const frame = [x, y, Math.min(left + wide, width - 1) - x, Math.min(top + tall, height - 1) - y];
    stroke(context, store.palette.accent, 1.5, () => context.rect(...frame));
  });
  canvas.onpointerdown = canvas.onpointermove = (event) => {
    if (event.buttons !== 1) return;
    canvas.setPointerCapture(event.pointerId);
    camera.moveTo((event.offsetX - place.left) / place.across, (event.offsetY - place.top) / place.down);
  };
  return { canvas, repaint };
}
