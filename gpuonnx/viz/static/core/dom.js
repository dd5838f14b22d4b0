// DOM helpers. Nothing is parsed from markup, so names from a model cannot inject HTML.

/** `tag` may carry classes, as in "div.row.wide". Children that are null or false are left out. */
export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes.map((word) => `gx-${word}`));
  for (const [key, value] of Object.entries(properties)) {
    if (key.includes("-") || key === "role") element.setAttribute(key, value);
    else element[key] = value;
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Keeps a browser from breaking a line within a number such as "1e-7". */
export const unbreakableNumbers = (text) =>
  text.split(/(-?\d[\d.]{0,24}e[-+]\d{1,3})/).map((part, at) => (at % 2 ? h("span.number", {}, part) : part));

export function button(label, title, onclick) {
  return h("button", { type: "button", title, onclick }, label);
}

export const colourBar = (background) => h("span.ramp", { style: `background: ${background}` });

export const swatch = (colour) => h("span.swatch", { style: `background: ${colour}` });

/** `options` holds [value, text] pairs, and the values keep their types. */
export function dropdown(label, options, chosen, onchoose) {
  const items = options.map(([value, text]) => h("option", { selected: value === chosen }, text));
  const onchange = ({ target }) => onchoose(options[target.selectedIndex][0]);
  return h("select", { "aria-label": label, onchange }, items);
}

/** A row of buttons of which one is pressed. */
export function tabs(options, chosen, onchoose) {
  const buttons = options.map(([value, text], at) =>
    button(text, "", () => {
      press(at);
      onchoose(value);
    }),
  );
  const press = (pressed) => buttons.forEach((tab, at) => tab.setAttribute("aria-pressed", at === pressed));
  press(options.findIndex(([value]) => value === chosen));
  return h("div.tabs", {}, buttons);
}

/** A table that is too wide stacks each row as lines of heading and value, so that nothing is clipped. */
export function table(head, rows) {
  const headings = head.map((text) => h("th", {}, text));
  const grid = h("table.grid", {}, h("tr", {}, headings), rows);
  for (const row of grid.rows) [...row.cells].forEach((cell, at) => (cell.dataset.heading = headings[at].textContent));
  const ruler = h("div"); // observed in place of the table, which stacking itself resizes
  new ResizeObserver(() => {
    grid.classList.remove("gx-stacked");
    grid.classList.toggle("gx-stacked", grid.offsetWidth > ruler.offsetWidth + 1);
  }).observe(ruler);
  return h("div", {}, ruler, grid);
}

export function tableRow(cells, properties = {}) {
  return h(
    "tr",
    properties,
    cells.map((cell) => h("td", {}, cell)),
  );
}
