// Reserves an estimate, does the work, and commits what it really cost.
// Usage: node reserve.mjs ORG

const node = process.env.QUOTAMESH_URL ?? "http://127.0.0.1:7400";

/**
 * @param {string} path
 * @param {object} body
 */
async function post(path, body) {
  const signal = AbortSignal.timeout(10_000);
  const response = await fetch(node + path, { method: "POST", body: JSON.stringify(body), signal });
  const answer = /** @type {{allowed?: boolean, reason?: string, id?: string, detail?: string}} */ (
    await response.json()
  );
  // A refusal is an answer; any other status is a mistake or an outage.
  if (!response.ok && response.status !== 429) throw new Error(answer.detail);
  return answer;
}

/** Stands for your own work, and returns the tokens that it used. */
async function work() {
  return 640;
}

// A retry with the same request_id gets the same reservation.
const estimate = { resource: "tokens", labels: { org: process.argv[2] }, amount: 1000 };
const reservation = await post("/v1/reservations", { ...estimate, request_id: crypto.randomUUID() });
if (!reservation.allowed) {
  console.error(`refused: ${reservation.reason}`);
  process.exit(1);
}
const path = `/v1/reservations/${reservation.id}`;
const used = await work().catch(async (error) => {
  await post(`${path}/cancel`, {});
  throw error;
});
await post(`${path}/commit`, { amount: used });
console.log(`committed ${used}`);
