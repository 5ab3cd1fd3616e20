// Starts the page once the node has accepted its token, and keeps every panel fresh.

import { Problem, complaint, get, poll, setToken, token } from "./api.js";
import { byId, hint, input, show } from "./dom.js";
import { startExplaining } from "./explain.js";
import { assignColours } from "./format.js";
import { quotaList, showLimits } from "./limits.js";
import { showMesh } from "./mesh.js";
import { alertList, auditTable, changeList } from "./records.js";

const page = /** @type {HTMLElement} */ (document.querySelector("main"));
const search = () => ({ search: input("search").value });
let hasStarted = false;

/** @param {string} id @param {number} everyMs @param {() => Promise<import("./dom.js").Child[]>} build */
function panel(id, everyMs, build) {
  return poll(everyMs, async () => {
    if (!page.hidden) show(id, ...(await build().catch((error) => [hint(`Not available: ${complaint(error)}.`)])));
  });
}

/** @param {boolean} isDemo */
async function startPanels(isDemo) {
  if (isDemo) (await import("./demo.js")).startDemo();
  startExplaining();
  const refreshQuotas = panel("quotas", 5_000, async () => quotaList(await get("debug/quotas", search())));
  input("search").addEventListener("input", refreshQuotas);
  panel("alerts", 5_000, alertList);
  panel("changes", 3_000, changeList);
  panel("audit", 5_000, auditTable);
}

/** @param {unknown} error */
function showFailure(error) {
  const needsToken = error instanceof Problem && (error.status === 401 || (error.status === 403 && token() !== null));
  if (needsToken) {
    show("sign-in-problem", token() !== null && `That did not work: ${error.message}.`);
    [byId("sign-in").hidden, page.hidden] = [false, true];
    setToken(null);
  }
  show("failure", `Nothing here is up to date: ${complaint(error)}.`);
  byId("failure").hidden = needsToken;
}

const refreshNow = poll(1_000, async () => {
  if (!byId("sign-in").hidden) return;
  /** @type {import("./api.js").Overview | void} */
  const overview = await get("debug/overview", search()).catch(showFailure);
  document.body.classList.toggle("stale", !overview);
  if (!overview) return;
  [byId("failure").hidden, page.hidden] = [true, false];
  assignColours(overview.mesh.members.map(({ name }) => name));
  showMesh(overview);
  showLimits(overview);
  if (!hasStarted) await startPanels(overview.demo);
  hasStarted = true;
});

input("search").addEventListener("input", refreshNow);
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot carry anything else, and no token holds it.
  setToken(input("token").value.replace(/[^!-~]/g, ""));
  input("token").value = "";
  byId("sign-in").hidden = true;
  refreshNow();
});
