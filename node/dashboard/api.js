// The admin API: its answers' shapes, the token, and polling.

/**
 * @typedef {Record<string, string>} Labels
 * @typedef {{name: string, region: string, state: string, share: number, cover: number, via: string | null,
 *   round_trip_ms: number | null}} Member
 * @typedef {{node: string, version: string, ready: boolean, waiting_for: string | null, leader: string | null,
 *   epoch: number, config_version: number, members: Member[],
 *   handovers: {from: string, to: string, share: number}[]}} Mesh
 * @typedef {{node: string, limit: string, key: string, labels: Labels | null, reason: string, count: number,
 *   last_ms_ago: number}} Refused
 * @typedef {{peer: string, limit: string, key: string, kind: string, state: string, rate: number,
 *   tokens: number}} Transfer
 * @typedef {{limit: string, allowed: number, refused: number, live_keys: number}} Decided
 * @typedef {{mesh: Mesh, grant: {id: number, epoch: number, live: boolean, end: string} | null, recovering: boolean,
 *   clock_ms: number, counts: Decided[], refusals: Refused[], transfers: Transfer[], transfer_count: number}} Activity
 * @typedef {{name: string, resource: string, quantity: string, per: string[], labels: Labels, pending: boolean}} Limit
 * @typedef {{mesh: Mesh, limits: Limit[], limit_count: number, demo: boolean,
 *   nodes: {name: string, activity: Activity | null, silence: string | null}[]}} Overview
 */

const TOKEN = "quotamesh-token";
const TIMEOUT_MS = 10_000;

/** The node answered, with a problem document. */
export class Problem extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const token = () => sessionStorage.getItem(TOKEN);

/** @param {string | null} value */
export function setToken(value) {
  if (value) sessionStorage.setItem(TOKEN, value);
  else sessionStorage.removeItem(TOKEN);
}

/** Paths are relative, so the page also works behind a proxy's prefix.
 * @param {string} path @param {object} [body] posted, if given @returns {Promise<any>} */
export async function call(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token() ? { [TOKEN]: token() ?? "" } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const answer = await response.json();
  if (!response.ok) throw new Problem(response.status, answer.detail ?? response.statusText);
  return answer;
}

/** @param {string} path @param {Record<string, string>} parameters */
export const get = (path, parameters) => call(`${path}?${new URLSearchParams(parameters)}`);

/** @param {unknown} error */
export const complaint = (error) => (error instanceof Problem ? error.message : "the node does not answer");

/** Runs `refresh` again and again while the tab is in view, never two at once.
 * @param {number} everyMs @param {() => Promise<void>} refresh @returns {() => void} asks for the next at once */
export function poll(everyMs, refresh) {
  let [timer, isRunning, isWanted] = [0, false, false];
  async function run() {
    clearTimeout(timer);
    isWanted = isRunning;
    if (isRunning) return;
    isRunning = true;
    const began = performance.now();
    try {
      if (!document.hidden) await refresh();
    } finally {
      isRunning = false;
      timer = window.setTimeout(run, isWanted ? 0 : Math.max(everyMs - (performance.now() - began), everyMs / 4));
    }
  }
  timer = window.setTimeout(run);
  return run;
}
