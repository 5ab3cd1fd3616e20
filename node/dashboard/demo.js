// The demo's chart and switches. A node outside the demo has no such routes, and never loads this.

import { call, complaint, poll } from "./api.js";
import { timeChart } from "./charts.js";
import { byId, hint, html, show, swatch } from "./dom.js";
import { linkTo } from "./explain.js";
import { colourOf, number, sum } from "./format.js";

/**
 * @typedef {{seconds: number, regions: {allowed: number, refused: number}[]}} Sample
 * @typedef {{name: string, admin_port: number, running: boolean, cut_off: boolean}} Region
 * @typedef {{tenant: string, limit: {rate: number, burst: number} | null, regions: Region[], history: Sample[],
 *   traffic: {per_second: number, busy: number, roams: boolean}}} Demo
 */

const LOADS = [250, 450, 700];

/** @type {Region[]} */
let regions = [];
let outcome = "";

/** This page, as another region's node serves it. @param {Region} region */
const pageAt = (region) => `${location.protocol}//${location.hostname}:${region.admin_port}/${location.hash}`;

/** @param {Region} region */
const isHere = (region) => String(region.admin_port) === location.port;

/** Each region's admissions, then all refusals. @param {Sample} from @param {Sample} to */
function between(from, to) {
  const refused = (/** @type {Sample} */ { regions }) => sum(regions.map((region) => region.refused));
  return [
    ...to.regions.map(({ allowed }, place) => allowed - from.regions[place].allowed),
    refused(to) - refused(from),
  ];
}

/** @param {Demo} demo */
function showChart({ tenant, limit, history }) {
  const points = history.slice(1).map((to, place) => ({
    seconds: to.seconds,
    values: between(history[place], to).map((count) => count / (to.seconds - history[place].seconds)),
  }));
  const [first, last, latest] = [history[0], history.at(-1), points.at(-1)?.values ?? []];
  const [seconds, admitted] = last ? [last.seconds - first.seconds, sum(between(first, last).slice(0, -1))] : [0, 0];
  const bound = limit && Math.floor(limit.burst + limit.rate * seconds);
  const marks = limit && [
    { value: limit.rate, label: `limit ${number(limit.rate)}/s` },
    { value: limit.rate + limit.burst, label: `with its saved-up burst of ${number(limit.burst)}`, faint: true },
  ];
  const [names, colours] = [regions.map(({ name }) => name), regions.map(({ name }) => colourOf(name))];
  const legend = [...names, "refused"].map((name, place) =>
    swatch(colours[place] ?? "excess", `${name} ${Math.round(latest[place] ?? 0)}/s`),
  );
  show(
    "demo-chart",
    html(
      "div",
      { class: "title" },
      html("h2", {}, `What ${tenant} is allowed, by region`),
      html("div", { class: "legend" }, ...legend),
    ),
    timeChart("Allowed and refused requests each second", points, [...colours, "excess"], marks ?? [], 1.12),
    html(
      "p",
      { id: "demo-total", "data-admitted": admitted, "data-bound": bound ?? undefined },
      `Allowed in the last ${Math.round(seconds)} s: `,
      html("b", {}, number(admitted)),
      bound !== null && `, where the limit permits ${number(bound)}.`,
    ),
  );
}

/** @param {string} label @param {string} path @param {object} body @param {boolean} [isPressed] */
function button(label, path, body, isPressed) {
  const pressed = isPressed === undefined ? undefined : String(isPressed);
  return html("button", { "data-path": path, "data-body": JSON.stringify(body), "aria-pressed": pressed }, label);
}

/** @param {string} name @param {Element[]} choices */
const group = (name, choices) =>
  html("div", { role: "group", "aria-label": name }, hint(name), html("div", { class: "choices" }, ...choices));

/** @param {Demo} demo */
function showControls({ traffic }) {
  const busy = regions.map(({ name }, place) =>
    button(name, "traffic", { busy: name }, !traffic.roams && traffic.busy === place),
  );
  const loads = LOADS.map((load) => button(`${load}/s`, "traffic", { per_second: load }, traffic.per_second === load));
  const cuts = regions.map(({ name, cut_off }) => button(name, "cut", { region: name }, cut_off));
  const views = regions.map((region) =>
    html("a", { href: region.running && pageAt(region), "aria-current": isHere(region) && "page" }, region.name),
  );
  const down = regions.find(({ running }) => !running);
  show(
    "demo-controls",
    group("Send most traffic to", [...busy, button("each in turn", "traffic", { busy: "roam" }, traffic.roams)]),
    group("Traffic", loads),
    group("Cut off", [...cuts, button("none", "cut", {}, !regions.some(({ cut_off }) => cut_off))]),
    html("div", { class: "pair" }, group("Look from", views), group("Leader", [button("Stop it", "stop-leader", {})])),
    (down || outcome) && hint(down ? `${down.name} is stopped, and starts again in a few seconds.` : outcome),
  );
}

/** @param {Event} event */
async function press({ target }) {
  if (!(target instanceof HTMLButtonElement)) return;
  try {
    const { stopped } = await call(`demo/${target.dataset.path}`, JSON.parse(target.dataset.body ?? "{}"));
    outcome = "";
    // The node that serves this page is going away.
    const refuge = regions.find((region) => region.name !== stopped && !region.cut_off);
    if (refuge && regions.find(isHere)?.name === stopped) location.assign(pageAt(refuge));
  } catch (error) {
    outcome = `Not done: ${complaint(error)}.`;
  }
}

export function startDemo() {
  const refreshNow = poll(1_000, async () => {
    /** @type {Demo | undefined} */
    const demo = await call("demo").catch(() => undefined);
    if (!demo) return;
    regions = demo.regions;
    showChart(demo);
    showControls(demo);
  });
  byId("demo").hidden = false;
  byId("demo-controls").addEventListener("click", (event) => press(event).then(refreshNow));
  if (!location.hash) history.replaceState(null, "", linkTo("api", { tenant: "acme" }));
}
