import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

// These files are older than the linter. Every other file is linted, so add none here.
const UNLINTED = [
  "core/canvas.js",
  "core/dom.js",
  "core/format.js",
  "core/scales.js",
  "core/search.js",
  "core/store.js",
  "core/theme.js",
  "explorer/app.js",
  "explorer/error_plot.js",
  "explorer/header.js",
  "explorer/node_panel.js",
  "explorer/report.js",
  "explorer/reproducer.js",
  "explorer/table.js",
  "explorer/widget.js",
  "graph/camera.js",
  "graph/colours.js",
  "graph/layout.js",
  "graph/minimap.js",
  "graph/paint.js",
  "graph/pointer.js",
  "graph/rows.js",
  "graph/scopes.js",
  "graph/view.js",
  "inspector/heatmap.js",
  "inspector/histogram.js",
  "inspector/inspector.js",
  "inspector/plane.js",
  "inspector/slice_view.js",
  "profile/app.js",
  "profile/charts.js",
  "profile/tables.js",
];

export default defineConfig([
  globalIgnores([".venv/", "dist/", ...UNLINTED.map((path) => `gpuonnx/viz/static/${path}`)]),
  js.configs.recommended,
  { files: ["gpuonnx/**"], languageOptions: { globals: globals.browser } },
  { ignores: ["gpuonnx/**"], languageOptions: { globals: globals.nodeBuiltin } },
]);
