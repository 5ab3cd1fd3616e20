// Each limit's rates over the whole mesh, the latest refusals, and usage against quota.

import { bar, extended, sparkline } from "./charts.js";
import { badge, hint, html, key, show, stacked, swatch, table } from "./dom.js";
import { linkTo } from "./explain.js";
import { ago, colourOf, listed, number, percent, sum } from "./format.js";

/**
 * @typedef {import("./api.js").Overview} Overview
 * @typedef {{limit: string, resource: string, key: string, labels: import("./api.js").Labels, quantity: string,
 *   size: number, used: number, soft: number[]}} Quota
 */

const MAX_REFUSALS = 6;

/** @type {Overview | undefined} */
let before;
/** Allowed and refused each second, by limit. @type {Map<string, import("./charts.js").Point[]>} */
let histories = new Map();

/** Allowed and refused each second since the last overview, over the nodes that are in both.
 * @param {Overview} overview @param {string} name */
function ratesOf({ nodes }, name) {
  const rates = nodes.flatMap((node) => {
    const views = [before?.nodes.find((old) => old.name === node.name)?.activity, node.activity];
    const [then, now] = views.map((view) => view?.counts.find(({ limit }) => limit === name));
    const seconds = ((views[1]?.clock_ms ?? 0) - (views[0]?.clock_ms ?? 0)) / 1_000;
    if (!then || !now || seconds <= 0) return [];
    // A restart starts the counts again.
    return [[now.allowed - then.allowed, now.refused - then.refused].map((more) => Math.max(more, 0) / seconds)];
  });
  return rates.length > 0 ? [0, 1].map((column) => sum(rates.map((rate) => rate[column]))) : undefined;
}

/** @param {Overview} overview @param {import("./api.js").Limit} limit */
function limitRow({ nodes }, limit) {
  const points = histories.get(limit.name) ?? [];
  const [allowed, refused] = points.at(-1)?.values ?? [];
  const keys = nodes.map(({ activity }) => activity?.counts.find((of) => of.limit === limit.name)?.live_keys ?? 0);
  const name = html("a", { href: linkTo(limit.resource, limit.labels) }, limit.name);
  return [
    stacked(
      html("span", {}, name, limit.pending && badge("warn", "pending")),
      limit.quantity + (limit.per.length > 0 ? `, for each ${listed(limit.per)}` : ""),
    ),
    allowed === undefined ? "…" : number(allowed),
    refused === undefined ? "…" : html("span", { class: refused > 0 && "alarming" }, number(refused)),
    sparkline(points, ["allowed", "refused"]),
    number(Math.max(0, ...keys)),
  ];
}

/** @param {Overview} overview */
function showRefusals({ nodes, limits }) {
  const minutes = (/** @type {import("./api.js").Refused} */ run) => Math.floor(run.last_ms_ago / 60_000);
  const runs = nodes.flatMap(({ activity }) => activity?.refusals ?? []);
  runs.sort((one, other) => minutes(one) - minutes(other) || other.count - one.count);
  const rows = runs.slice(0, MAX_REFUSALS).map((run) => {
    const resource = limits.find(({ name }) => name === run.limit)?.resource;
    const name =
      resource && run.labels ? html("a", { href: linkTo(resource, run.labels) }, key(run.key)) : key(run.key);
    return [
      stacked(name, run.limit),
      stacked(swatch(colourOf(run.node), run.node), run.reason),
      stacked(number(run.count), ago(run.last_ms_ago)),
    ];
  });
  show("refusals", rows.length > 0 ? table(["Key", "Where", "#Times"], rows) : hint("None in the last 15 minutes."));
}

/** @param {Overview} overview */
export function showLimits(overview) {
  const { limits, limit_count } = overview;
  histories = new Map(
    limits.map(({ name }) => {
      const [points, rates] = [histories.get(name) ?? [], ratesOf(overview, name)];
      return [name, rates ? extended(points, rates) : points];
    }),
  );
  before = overview;
  const rows = limits.map((limit) => limitRow(overview, limit));
  show(
    "limits",
    rows.length > 0 ? table(["Limit", "#Allowed/s", "#Refused/s", "Last minute", "#Keys"], rows) : hint("No limits."),
    limit_count > limits.length && hint(`The first ${limits.length} of ${number(limit_count)}. Search for the others.`),
  );
  show("resources", ...[...new Set(limits.map(({ resource }) => resource))].map((value) => html("option", { value })));
  showRefusals(overview);
}

/** @param {Quota} quota */
function quotaRow({ limit, resource, key: name, labels, quantity, size, used, soft }) {
  const fraction = size > 0 ? used / size : 1;
  const colour = fraction >= 1 ? "refused" : soft.some((threshold) => fraction >= threshold) ? "near" : "allowed";
  return html(
    "li",
    {},
    html("div", { class: "title" }, html("a", { href: linkTo(resource, labels) }, key(name)), percent(fraction)),
    bar([{ value: used, colour }], size, soft),
    hint(`${limit}: ${number(used)} of ${quantity}`),
  );
}

/** @param {{quotas: Quota[], partial: boolean, unreachable_nodes: string[]}} answer */
export function quotaList({ quotas, partial, unreachable_nodes }) {
  return [
    quotas.length > 0 ? html("ul", { class: "list" }, ...quotas.map(quotaRow)) : hint("No quota is in use."),
    partial && hint("There are too many keys to look at them all, so a fuller one may be missing."),
    unreachable_nodes.length > 0 && hint(`This leaves out what ${listed(unreachable_nodes)} used.`),
  ];
}
