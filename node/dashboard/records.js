// What changes slowly: alerts, pending changes and the audit trail.

import { call, get } from "./api.js";
import { badge, hint, html, key, stacked, table } from "./dom.js";
import { clock, listed, number, percent } from "./format.js";

/**
 * @typedef {{limit: string, key: string, threshold: number, size: number, used: number, raised_at: string}} Alert
 * @typedef {{limit: string, labels: object, to: object, requested_by: string, reason: string | null}} Increase
 * @typedef {{time: string, actor: string, action: string, limit: string | null, subject: string | null,
 *   reason: string | null}} Audit
 */

const MAX_ROWS = 10;
/** Pages that one refresh reads of a long list. */
const MAX_PAGES = 5;
const DAY_MS = 86_400_000;

/** The trail is served oldest first, so it is read on from where the last refresh stopped. */
const trail = { from: new Date(Date.now() - DAY_MS).toISOString(), cursor: "", latest: /** @type {Audit[]} */ ([]) };

/** @param {Element[]} items @param {string} otherwise */
const list = (items, otherwise) => (items.length > 0 ? html("ul", { class: "list" }, ...items) : hint(otherwise));

/** @param {string} tone @param {string} word @param {import("./dom.js").Child} what @param {string} detail */
const item = (tone, word, what, detail) =>
  html("li", {}, html("div", { class: "title" }, what, badge(tone, word)), hint(detail));

/** @param {object} fields @param {string} between */
const pairs = (fields, between) =>
  Object.entries(fields)
    .map((pair) => pair.join(between))
    .join(", ");

export async function alertList() {
  /** @type {{alerts: Alert[], next: string | null}} */
  const { alerts, next } = await call("v1/alerts");
  alerts.sort((one, other) => Date.parse(other.raised_at) - Date.parse(one.raised_at));
  const row = (/** @type {Alert} */ { limit, key: name, threshold, size, used, raised_at }) =>
    item("warn", percent(threshold), key(name), `${limit}: ${number(used)} of ${number(size)}, ${clock(raised_at)}`);
  return [
    list(alerts.slice(0, MAX_ROWS).map(row), "No key has reached a soft threshold."),
    next !== null && hint(`The latest of the first ${number(alerts.length)}; /v1/alerts pages through them all.`),
  ];
}

export async function changeList() {
  /** @type {[{waiting_for: string[], held: string[], conflicts: string[]}, {increases: Increase[]}]} */
  const [{ waiting_for, held, conflicts }, { increases }] = await Promise.all([
    call("debug/changes"),
    get("v1/increases", { state: "pending", count: String(MAX_ROWS) }),
  ]);
  const waiting = `Until ${listed(waiting_for)} confirms it, the larger of the old and new values holds.`;
  const items = [
    ...(waiting_for.length > 0 ? [item("warn", "pending", "The last change of limits", waiting)] : []),
    ...conflicts.slice(0, MAX_ROWS).map((name) => item("bad", "conflict", name, "See `quotamesh limits conflicts`.")),
    ...held.slice(0, MAX_ROWS).map((name) => item("warn", "held", name, "The edit has not reached the leader.")),
    ...increases.map(({ limit, labels, to, requested_by, reason }) => {
      const detail = `${limit} to ${pairs(to, " ")}, asked by ${requested_by}${reason ? `: ${reason}` : ""}`;
      return item("plain", "increase", key(pairs(labels, "=")), detail);
    }),
  ];
  return [list(items, "Every change is in force.")];
}

export async function auditTable() {
  let isBehind = true;
  for (let page = 0; isBehind && page < MAX_PAGES; page++) {
    /** @type {{records: Audit[], cursor: string, more: boolean}} */
    const { records, cursor, more } = await get("v1/audit", {
      from: trail.from,
      ...(trail.cursor && { cursor: trail.cursor }),
    });
    const newest = [...records.reverse(), ...trail.latest].sort(
      (one, other) => Date.parse(other.time) - Date.parse(one.time),
    );
    [trail.cursor, trail.latest, isBehind] = [cursor, newest.slice(0, MAX_ROWS), more];
  }
  const row = (/** @type {Audit} */ { time, actor, action, limit, subject, reason }) => [
    stacked(action, clock(time)),
    actor,
    stacked(html("span", {}, limit, " ", subject && key(subject)), reason),
  ];
  return [
    trail.latest.length > 0 ? table(["What", "Who", "Of"], trail.latest.map(row)) : hint("Nothing has been recorded."),
    isBehind && hint("Still reading later records…"),
  ];
}
