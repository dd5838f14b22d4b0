// Elements are built here and nowhere parsed from markup, so text from a model stays text.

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

export function button(label, title, onclick) {
  return h("button", { type: "button", title, onclick }, label);
}

/** `options` holds [value, text] pairs, and the values keep their types. */
export function chooser(label, options, chosen, onchoose) {
  const items = options.map(([value, text]) => h("option", { selected: value === chosen }, text));
  const select = h(
    "select",
    { "aria-label": label, onchange: () => onchoose(options[select.selectedIndex][0]) },
    items,
  );
  return select;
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

export function table(head, rows) {
  return h(
    "table.grid",
    {},
    h(
      "tr",
      {},
      head.map((text) => h("th", {}, text)),
    ),
    rows,
  );
}

export function tableRow(cells, properties = {}) {
  return h(
    "tr",
    properties,
    cells.map((cell) => h("td", {}, cell)),
  );
}
