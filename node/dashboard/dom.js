// Builds the page. A string is only ever added as a text node or an attribute's value.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */

/** @param {Child[]} children */
function nodes(children) {
  const present = children.filter((child) => child !== false && child !== null && child !== undefined);
  return present.map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

/** @param {Element} element @param {Attributes} attributes @param {Child[]} children */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function input(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/** Changes only what differs, so that focus, selection and a click in progress outlast a refresh.
 * @param {Node} parent @param {Node[]} wanted */
function patch(parent, wanted) {
  wanted.forEach((next, place) => {
    const old = parent.childNodes[place];
    if (!old) {
      parent.appendChild(next);
    } else if (old.nodeName !== next.nodeName) {
      old.replaceWith(next);
    } else if (old instanceof Element && next instanceof Element) {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes)
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      patch(old, [...next.childNodes]);
    } else if (old.nodeValue !== next.nodeValue) {
      old.nodeValue = next.nodeValue;
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/** Makes `children` the content of the element with this id.
 * @param {string} id @param {Child[]} children */
export function show(id, ...children) {
  patch(byId(id), nodes(children));
}

/** A heading that starts with `#` is of numbers.
 * @param {string[]} headings @param {Child[][]} rows */
export function table(headings, rows) {
  const style = (/** @type {number} */ column) => ({ class: headings[column].startsWith("#") && "number" });
  const head = html(
    "tr",
    {},
    ...headings.map((heading, column) => html("th", style(column), heading.replace("#", ""))),
  );
  const body = rows.map((row) => html("tr", {}, ...row.map((cell, column) => html("td", style(column), cell))));
  return html("div", { class: "scroll" }, html("table", {}, html("thead", {}, head), html("tbody", {}, ...body)));
}

/** @param {Child[]} children */
export const hint = (...children) => html("p", { class: "hint" }, ...children);

/** @param {string} tone `good`, `warn`, `bad` or `plain` @param {string} text */
export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

/** Two lines in one cell. @param {Child} main @param {Child} detail */
export const stacked = (main, detail) => html("div", {}, html("div", {}, main), html("div", { class: "hint" }, detail));

/** A user's own text, which cannot reorder the text around it. @param {string} text */
export const key = (text) => html("bdi", { class: "key", title: text }, text || "(all)");

/** A name, after the colour that stands for it in charts. @param {string} colour @param {string} name */
export const swatch = (colour, name) => html("span", { class: "swatch" }, html("i", { class: colour }), name);
