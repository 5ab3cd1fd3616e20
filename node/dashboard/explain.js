// "Why is a request refused?" The question is the address's fragment, so an answer can be shared as a link.

import { call, complaint, poll } from "./api.js";
import { bar, extended, timeChart } from "./charts.js";
import { badge, byId, hint, html, input, key, show, swatch, table } from "./dom.js";
import { clock, colourOf, number, sum } from "./format.js";

/**
 * @typedef {{node: string, rate: number, burst: number, balance: number, used: number,
 *   loans: {peer: string, direction: string, rate: number}[]}} Held
 * @typedef {{name: string, key: string, quantity: string, size: number, rate: number | null, nodes: Held[],
 *   recent_refusals: import("./api.js").Refused[],
 *   override: {source: string, when: string, instead_of: string, expires_at: string | null} | null}} Matched
 * @typedef {{node: string, outcome: string, verdict: string}} NodeVerdict
 * @typedef {{verdict: string, nodes: NodeVerdict[], limits: Matched[], unreachable_nodes: string[],
 *   skipped: {name: string, why: string}[]}} Explanation
 */

const LABEL = "label.";
const JUST_NOW_MS = 5_000;
/** @type {Record<string, [string, string]>} */
const OUTCOMES = {
  allow: ["good", "allows"],
  borrow: ["good", "borrows"],
  queue: ["warn", "queues"],
  refuse: ["bad", "refuses"],
  unknown: ["warn", "no answer"],
};

/** Each rate limit's shares over the last minute. @type {Map<string, import("./charts.js").Point[]>} */
const shares = new Map();

/** The link that explains a request.
 * @param {string} resource @param {import("./api.js").Labels} labels @param {string} amount */
export function linkTo(resource, labels, amount = "") {
  const isReserved = (/** @type {string} */ name) => /^(resource$|amount$|label\.)/.test(name);
  const pairs = Object.entries(labels).map(([name, value]) => [isReserved(name) ? LABEL + name : name, value]);
  return `#${new URLSearchParams([["resource", resource], ...pairs, ...(amount ? [["amount", amount]] : [])])}`;
}

/** Reads `a=1 b="two words"`. @param {string} text */
function parseLabels(text) {
  const pair = /("(?:[^"\\]|\\.)*"|[^\s="]+)=("(?:[^"\\]|\\.)*"|\S*)/g;
  if (text.replace(pair, "").trim()) throw new SyntaxError("text is left over");
  const plain = (/** @type {string} */ word) => (word.startsWith('"') ? JSON.parse(word) : word);
  return Object.fromEntries([...text.matchAll(pair)].map(([, name, value]) => [plain(name), plain(value)]));
}

function fillForm() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const quoted = (/** @type {string} */ word, /** @type {RegExp} */ odd) =>
    odd.test(word) ? JSON.stringify(word) : word;
  const labels = [...asked].filter(([name]) => name !== "resource" && name !== "amount");
  input("resource").value = asked.get("resource") ?? "";
  input("amount").value = asked.get("amount") ?? "";
  input("labels").value = labels
    .map(([name, value]) => `${quoted(name.replace(/^label\./, ""), /[\s"=]/)}=${quoted(value, /[\s"]/)}`)
    .join(" ");
}

/** @param {SubmitEvent} event */
function ask(event) {
  event.preventDefault();
  try {
    location.hash = linkTo(input("resource").value, parseLabels(input("labels").value), input("amount").value.trim());
  } catch {
    input("labels").setCustomValidity('Write labels as tenant=acme plan="two words".');
    input("labels").reportValidity();
  }
}

/** @param {NodeVerdict} node @param {Matched[]} limits */
function verdictRow({ node, outcome, verdict }, limits) {
  const runs = limits.flatMap((limit) => limit.recent_refusals);
  const isRefusing = runs.some((run) => run.node === node && run.last_ms_ago <= JUST_NOW_MS);
  const [tone, word] = isRefusing && outcome !== "refuse" ? ["bad", "at its limit"] : OUTCOMES[outcome];
  return html("li", { "data-node": node }, swatch(colourOf(node), node), badge(tone, word), html("span", {}, verdict));
}

/** The shortest unit of time in which `rate` is at least one, and its seconds.
 * @param {number} rate @returns {[string, number]} */
function unitFor(rate) {
  const shorter = Object.entries({ s: 1, min: 60, h: 3_600 }).find(([, seconds]) => rate * seconds >= 1);
  return shorter ?? ["day", 86_400];
}

/** What a node has borrowed from each peer, less what it has lent to it.
 * @param {Held} held @param {[string, number]} unit */
function netLoans({ loans }, [unit, seconds]) {
  const signed = (/** @type {Held["loans"][0]} */ { direction, rate }) => (direction === "lent" ? -rate : rate);
  const described = [...new Set(loans.map(({ peer }) => peer))].sort().flatMap((peer) => {
    const net = sum(loans.filter((loan) => loan.peer === peer).map(signed));
    return net === 0 ? [] : `${number(Math.abs(net) * seconds)}/${unit} ${net < 0 ? "to" : "from"} ${peer}`;
  });
  return described.join(", ") || "none";
}

/** @param {Matched} limit @param {number} rate @param {string[]} names every member, answering or not */
function rateShares(limit, rate, names) {
  const held = names.map((name) => limit.nodes.find(({ node }) => node === name)?.rate ?? 0);
  // Nodes answer at slightly different moments, so a loan may be seen at both ends or at neither.
  const scale = Math.min(1, rate / (sum(held) || 1));
  const points = extended(
    shares.get(limit.name) ?? [],
    held.map((value) => value * scale),
  );
  shares.set(limit.name, points);
  const [unit, seconds] = unitFor(rate);
  const row = (/** @type {Held} */ node) => [
    swatch(colourOf(node.node), node.node),
    ...[node.rate * seconds, node.burst, node.balance].map(number),
    netLoans(node, [unit, seconds]),
  ];
  const whole = { value: rate, label: `who holds the ${number(rate * seconds)}/${unit}` };
  return [
    timeChart("Each node's share of the rate", points, names.map(colourOf), [whole], 1.25),
    table(["Node", `#Rate/${unit}`, "#Burst", "#Tokens", "Loans"], limit.nodes.map(row)),
  ];
}

/** @param {Matched} limit */
function stockShares({ nodes, size }) {
  const used = nodes.map(({ node, used }) => ({ value: used, colour: colourOf(node) }));
  const row = (/** @type {Held} */ { node, burst, used, balance }) => [
    swatch(colourOf(node), node),
    ...[burst, used, balance].map(number),
  ];
  return [bar(used, size), table(["Node", "#Base share", "#Used", "#Free"], nodes.map(row))];
}

/** @param {Matched} limit @param {string[]} names */
function limitPanel(limit, names) {
  const winner = limit.override;
  const until = winner?.expires_at ? `, until ${clock(winner.expires_at)}` : "";
  return html(
    "div",
    { class: "matched" },
    html("h3", {}, limit.name, key(limit.key), html("span", { class: "hint" }, limit.quantity)),
    winner && hint(`Set by the ${winner.source} override for ${winner.when}, instead of ${winner.instead_of}${until}.`),
    ...(limit.rate === null ? stockShares(limit) : rateShares(limit, limit.rate, names)),
  );
}

async function refresh() {
  const asked = location.hash.slice(1);
  if (!asked)
    return show("explanation", hint("Describe a request, or pick a refusal or a limit. Asking spends nothing."));
  try {
    /** @type {Explanation} */
    const { verdict, nodes, limits, skipped } = await call(`debug/explain?${asked}`);
    if (asked !== location.hash.slice(1)) return;
    const names = nodes.map(({ node }) => node);
    show(
      "explanation",
      html("p", { class: "verdict" }, verdict),
      html("ul", { class: "verdicts" }, ...nodes.map((node) => verdictRow(node, limits))),
      ...limits.map((limit) => limitPanel(limit, names)),
      ...skipped.map(({ name, why }) => hint(`Skipped ${name}: ${why}.`)),
    );
  } catch (error) {
    show("explanation", html("p", { class: "notice warn" }, `No explanation: ${complaint(error)}.`));
  }
}

export function startExplaining() {
  const refreshNow = poll(1_000, refresh);
  byId("question").addEventListener("submit", ask);
  input("labels").addEventListener("input", () => input("labels").setCustomValidity(""));
  addEventListener("hashchange", () => {
    shares.clear();
    fillForm();
    show("explanation", hint("Asking every node…"));
    byId("explain").scrollIntoView({ block: "nearest" });
    refreshNow();
  });
  fillForm();
}
