// Charts, as SVG that stretches to its box. Their labels are HTML, so that text keeps its size.

import { html, svg } from "./dom.js";
import { number, sum } from "./format.js";

/** @typedef {{seconds: number, values: number[]}} Point */

export const SHOWN_SECONDS = 60;

/** @param {string} name @param {Element[]} shapes */
const canvas = (name, shapes) =>
  svg("svg", { class: name, viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, ...shapes);

/** One band for each colour, stacked from the bottom; the newest point is at the right edge.
 * @param {Point[]} points @param {string[]} colours @param {number} top */
function bands(points, colours, top) {
  const end = points.at(-1)?.seconds ?? 0;
  const edge = (/** @type {number} */ count) =>
    points.map(({ seconds, values }) => {
      const [x, y] = [1 - (end - seconds) / SHOWN_SECONDS, 1 - sum(values.slice(0, count)) / top];
      return `${(x * 100).toFixed(2)},${(y * 100).toFixed(2)}`;
    });
  return colours.map((colour, layer) =>
    svg("polygon", { class: colour, points: [...edge(layer + 1), ...edge(layer).reverse()].join(" ") }),
  );
}

/** @param {Point[]} points */
const highest = (points) => Math.max(1e-9, ...points.map(({ values }) => sum(values)));

/** @param {Point[]} points @param {string[]} colours */
export const sparkline = (points, colours) => canvas("spark", bands(points, colours, highest(points)));

/** The last minute, with a level line for each mark.
 * @param {string} description @param {Point[]} points @param {string[]} colours
 * @param {{value: number, label: string, faint?: boolean}[]} marks @param {number} headroom */
export function timeChart(description, points, colours, marks, headroom) {
  const top = Math.max(highest(points), ...marks.map(({ value }) => value)) * headroom;
  const levels = marks.flatMap(({ value, label, faint }) => {
    const y = `${(100 * (1 - value / top)).toFixed(2)}%`;
    return [
      svg("line", { class: faint ? "level faint" : "level", x1: 0, x2: "100%", y1: y, y2: y }),
      svg("text", { x: 6, y, dy: -5 }, label),
    ];
  });
  return html(
    "figure",
    { role: "img", "aria-label": description },
    html("div", { class: "plot" }, canvas("", bands(points, colours, top)), svg("svg", {}, ...levels)),
    html("figcaption", {}, html("span", {}, `${SHOWN_SECONDS} s ago`), html("span", {}, "now")),
  );
}

/** Parts of a whole, side by side, with a tick at each of the fractions `ticks`.
 * @param {{value: number, colour: string}[]} parts @param {number} whole @param {number[]} ticks */
export function bar(parts, whole, ticks = []) {
  const widths = parts.map(({ value }) => (100 * Math.max(value, 0)) / (whole || 1));
  const shapes = parts.map(({ value, colour }, place) => {
    const box = { class: colour, x: sum(widths.slice(0, place)), width: widths[place], height: 100 };
    return svg("rect", box, svg("title", {}, number(value)));
  });
  const marks = ticks.map((tick) => svg("line", { x1: tick * 100, x2: tick * 100, y1: 0, y2: 100 }));
  return canvas("bar", [...shapes, ...marks]);
}

/** Adds a point for the present, and drops those that have left the chart.
 * @param {Point[]} points @param {number[]} values */
export function extended(points, values) {
  const seconds = performance.now() / 1_000;
  return [...points.filter((point) => seconds - point.seconds <= SHOWN_SECONDS), { seconds, values }];
}
