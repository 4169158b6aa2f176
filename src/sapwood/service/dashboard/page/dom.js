// Building blocks. A string only ever becomes a text node, so nothing that a model wrote is read as markup.

const byId = (id) => document.getElementById(id);
const present = (nodes) => nodes.flat(Infinity).filter((node) => node || node === 0);

/** An element, from `tag.class.class`, its attributes and handlers, and its children. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (typeof value === "function") node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

/** Replaces the children if they differ, and gives the focus back to the one with the same id. */
function patch(parent, ...children) {
  const next = parent.cloneNode();
  next.append(...present(children));
  if (next.isEqualNode(parent)) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...next.childNodes);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

function num(value, signed = false) {
  if (value == null) return "–";
  const size = Math.abs(value);
  const options = size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  const text = size && size < 1e-3 ? size.toExponential(1) : size.toLocaleString("en", options);
  return (value < 0 ? "−" : signed && value > 0 ? "+" : "") + text;
}

/** A figure as the server wrote it, with what follows the number in small type. */
function figure({ text }) {
  const [value, ...rest] = text.split(" ");
  return h("span.figure", value, rest.length > 0 && [" ", h("small", rest.join(" "))]);
}

const withCode = (sentence) => sentence.split("`").map((part, place) => (place % 2 ? h("code", part) : part));
const badge = (text, tone = "") => h(`span.badge.${tone || "plain"}`, text);
const TONES = { running: "live", finished: "good", stopped: "warn", failed: "bad", "ended unexpectedly": "bad", unreadable: "bad" };
const stateBadge = (run) => badge(run.state, `${TONES[run.state] ?? "plain"}.state`);
const findingTone = ({ rule }) => (rule === "solved" ? "good" : "warn");
const toneOf = (value) => (value > 0 ? "up" : value < 0 ? "down" : "flat");

/** On a phone each row becomes a card, in which a cell is labelled by its heading. */
function table(headings, rows) {
  return h("table", h("thead", h("tr", headings.map((name) => h("th", { scope: "col" }, name)))), h("tbody", rows));
}

function row(headings, cells) {
  cells.forEach((cell, place) => (cell.dataset.label = headings[place]));
  return h("tr", cells);
}

function startTheme() {
  const root = document.documentElement;
  const show = (theme) => {
    root.dataset.theme = theme;
    byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
    for (const plot of document.querySelectorAll(".plot")) plot.redraw?.();
  };
  const store = location.protocol === "file:" ? {} : localStorage;
  show(store.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
  byId("theme").onclick = () => show((store.theme = root.dataset.theme === "dark" ? "light" : "dark"));
}
