// The mesh: its status line, what needs attention, its map, and its leases and transfers.

import { badge, hint, html, key, show, svg, swatch, table } from "./dom.js";
import { colourOf, listed, number, percent } from "./format.js";

/** @typedef {import("./api.js").Overview} Overview */

/** Past this many members the map shows links but not their round trips, which the table has. */
const MAX_LABELLED = 4;
const MAX_MAPPED = 12;

/** @param {Overview} overview */
function troubles({ mesh, nodes }) {
  const silent = nodes.filter(({ activity }) => !activity).map(({ name }) => name);
  const others = nodes.flatMap(({ name, activity }) => {
    const detours = activity?.mesh.members.filter((peer) => peer.via && peer.name > name) ?? [];
    return [
      activity?.recovering && `${name} is recovering from a crash, and does not refill yet.`,
      ...detours.map(
        (peer) => `The link between ${name} and ${peer.name} is down; ${peer.via} passes their messages on.`,
      ),
    ];
  });
  return [
    !mesh.ready && `${mesh.node} is not ready${mesh.waiting_for ? `: ${mesh.waiting_for}` : ""}.`,
    silent.length > 0 && `${mesh.node} cannot reach ${listed(silent)}. The figures below leave out what happens there.`,
    mesh.ready &&
      !mesh.leader &&
      `${mesh.node} hears from no leader: leases are not renewed, and limits cannot change.`,
    ...others,
  ].filter((trouble) => typeof trouble === "string");
}

/** @param {Overview} overview @param {string} one @param {string} other */
function roundTrip({ nodes }, one, other) {
  const seen = (/** @type {string} */ from, /** @type {string} */ to) =>
    nodes.find(({ name }) => name === from)?.activity?.mesh.members.find(({ name }) => name === to)?.round_trip_ms;
  // Undefined when neither end answered, and null when one says that the link is down.
  const views = [seen(one, other), seen(other, one)];
  return views.find((ms) => typeof ms === "number") ?? views.find((ms) => ms === null);
}

/** @param {Overview} overview */
function map(overview) {
  const { mesh, nodes } = overview;
  const places = nodes.map(({ name, activity }, place) => {
    const angle = (2 * Math.PI * place) / nodes.length + (nodes.length === 2 ? Math.PI / 2 : 0);
    const [x, y] = [160 + 115 * Math.sin(angle), (nodes.length === 3 ? 104 : 88) - 62 * Math.cos(angle)];
    return { name, isUp: Boolean(activity), x, y };
  });
  const links = places.flatMap((one, place) =>
    places.slice(place + 1).flatMap((other) => {
      const ms = roundTrip(overview, one.name, other.name);
      const [tone, text] =
        ms === undefined ? ["unknown", "?"] : ms === null ? ["down", "down"] : ["", `${number(ms)} ms`];
      const middle = { class: tone, x: (one.x + other.x) / 2, y: (one.y + other.y) / 2 + 4 };
      return [
        svg("line", { class: tone, x1: one.x, y1: one.y, x2: other.x, y2: other.y }),
        nodes.length <= MAX_LABELLED && svg("text", middle, text),
      ];
    }),
  );
  const dots = places.flatMap(({ name, isUp, x, y }) => [
    name === mesh.leader && svg("circle", { class: "leader", cx: x, cy: y, r: 16 }),
    svg("circle", { class: isUp ? colourOf(name) : "silent", cx: x, cy: y, r: 11 }),
    svg("text", { class: "name", x, y: y < 88 ? y - 22 : y + 32 }, name),
  ]);
  const frame = { class: "map", viewBox: "0 -8 320 196", role: "img", "aria-label": "Members and their round trips" };
  return svg("svg", frame, ...links, ...dots);
}

/** @param {import("./api.js").Member} member */
function way({ via, round_trip_ms }) {
  if (via) return `via ${via}`;
  return round_trip_ms === null ? "down" : `${number(round_trip_ms)} ms`;
}

/** @param {Overview} overview */
function members(overview) {
  const { mesh, nodes } = overview;
  const row = (/** @type {import("./api.js").Member} */ member) => [
    swatch(colourOf(member.name), member.name),
    html(
      "span",
      { "data-member": member.name },
      badge(member.state === "active" ? "good" : "warn", member.state),
      member.name === mesh.leader && badge("plain", "leader"),
    ),
    percent(member.share) + (member.cover > 0 ? ` + ${percent(member.cover)}` : ""),
    member.name === mesh.node ? "this node" : way(member),
  ];
  show(
    "mesh",
    nodes.length > 1 && nodes.length <= MAX_MAPPED && map(overview),
    table(["Node", "State", "#Share", "#Round trip"], mesh.members.map(row)),
    ...mesh.handovers.map(({ from, to, share }) => hint(`${from} is handing ${percent(share)} to ${to}.`)),
  );
}

/** @param {Overview} overview */
function leases({ nodes }) {
  const rows = nodes.map(({ name, activity, silence }) => {
    const [node, grant] = [swatch(colourOf(name), name), activity?.grant];
    if (!activity) return [node, html("span", { title: silence ?? "" }, badge("warn", "no answer")), "", "", "", ""];
    const state = badge(grant?.live ? "good" : "bad", grant?.live ? "live" : grant ? "ended" : "none");
    const end = grant && new Date(grant.end).toLocaleTimeString();
    return [node, state, grant?.id, grant?.epoch, end, number(activity.transfer_count)];
  });
  const transfers = nodes.flatMap(({ name, activity }) =>
    (activity?.transfers ?? []).map((moving) => [
      `${name} → ${moving.peer}`,
      `${moving.kind}, ${moving.state}`,
      html("span", {}, moving.limit, " ", key(moving.key)),
      number(moving.rate),
      number(moving.tokens),
    ]),
  );
  show(
    "leases",
    table(["Node", "Lease", "#Number", "#Epoch", "#Ends", "#In flight"], rows),
    html(
      "div",
      { class: "transfers" },
      transfers.length > 0
        ? table(["Transfer", "Kind", "Of", "#Rate/s", "#Tokens"], transfers)
        : hint("Every transfer has been acknowledged."),
    ),
  );
}

/** @param {Overview} overview */
export function showMesh(overview) {
  const [{ mesh }, found] = [overview, troubles(overview)];
  const fact = (/** @type {string} */ name, /** @type {string | number} */ value) =>
    html("span", { "data-fact": name }, `${name} `, html("b", {}, value));
  document.title = `${mesh.node} · quotamesh`;
  show(
    "status",
    fact("node", mesh.node),
    fact("leader", mesh.leader ?? "none"),
    fact("epoch", mesh.epoch),
    fact("limits version", mesh.config_version),
    found.length > 0 ? badge("warn", "degraded") : badge("good", "healthy"),
  );
  show("attention", ...found.map((trouble) => html("p", { class: "notice warn" }, trouble)));
  members(overview);
  leases(overview);
}
