// Numbers, times and colours as the page shows them.

const COLOURS = 6;
/** @type {string[]} */
let members = [];

/** @param {number} value */
export function number(value) {
  const size = Math.abs(value);
  const maximumFractionDigits = size < 1 ? 2 : size < 100 ? 1 : 0;
  return value.toLocaleString("en", { maximumFractionDigits, signDisplay: "negative" });
}

/** @param {number} fraction */
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;

/** @param {number} ms */
export function ago(ms) {
  if (ms < 2_000) return "now";
  return ms < 90_000 ? `${Math.round(ms / 1_000)} s ago` : `${Math.round(ms / 60_000)} min ago`;
}

/** @param {string} time */
export function clock(time) {
  return new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
}

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {string[]} names */
export const listed = (names) => new Intl.ListFormat("en-GB").format(names);

/** @param {string[]} names */
export function assignColours(names) {
  members = names;
}

/** The class that gives a member its colour. @param {string} name */
export const colourOf = (name) => `c${Math.max(members.indexOf(name), 0) % COLOURS}`;
