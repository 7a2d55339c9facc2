// Polls the router and fills in the page.

import { bytes, count, drawLine, drawSteps, duration } from "./charts.js";
import { showFindings } from "./findings.js";
import { $, call, setKey, setText } from "./page.js";
import { offerImages } from "./image.js";
import "./prompt.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000; // the router waits less than this for a scheduler or its own processes
const SMOOTHING_SECONDS = 5;
const STEP_SLOTS = 120;
const MAX_REPLICAS = 64;
const TONES = { outage: "bad", warning: "warn", tuning: "warn", notice: "plain" };
const TIERS = { host: "Host memory", disk: "Disk" };

const sum = (values) => values.reduce((a, b) => a + b, 0);

function setStatus(text, tone) {
  setText($("status"), text);
  $("status").className = `pill ${tone}`;
  document.title = `${text} · Octavo`;
}

// ---- The server's state ----

function showCharts({ now, history }) {
  const end = Math.floor(now);
  const span = Math.min(300, Math.max(30, end - (history[0]?.time ?? end)));
  const windows = Array.from({ length: span }, (_, index) => {
    const last = end - span + index;
    return history.filter(({ time }) => time <= last && time > last - SMOOTHING_SECONDS);
  });
  const total = (seconds, field) => sum(seconds.map((second) => second[field]));
  const rate = (field) => (seconds) => total(seconds, field) / SMOOTHING_SECONDS;
  const mean = (top, bottom) => (seconds) =>
    total(seconds, bottom) ? total(seconds, top) / total(seconds, bottom) : null;
  for (const [id, measure, format, tone] of [
    ["throughput", rate("tokens"), count, "decode"],
    ["first-token", mean("first_token_seconds", "first_tokens"), duration, "decode"],
    ["gap", mean("gap_seconds", "gaps"), duration, "decode"],
    ["failures", rate("failed"), count, "bad"],
  ]) {
    const values = windows.map(measure);
    drawLine($(id), values, format, tone);
    setText($(`${id}-now`), values.at(-1) === null ? "–" : format(values.at(-1)));
  }
}

function showSources({ sources }) {
  const total = sum(Object.values(sources));
  for (const item of $("sources").querySelectorAll("li")) {
    const { source } = item.dataset;
    const tokens = sources[source] ?? 0;
    const percent = total && (100 * tokens) / total;
    $("sources").querySelector(`.bar .${source}`).style.width = `${percent}%`;
    setText(item.querySelector("b"), tokens ? `${count(tokens)} (${count(percent)}%)` : "0");
  }
}

function describeTiers({ tiers, loading }) {
  const lines = tiers.map((tier) => `${TIERS[tier.name]}: ${count(100 * tier.used)}% of ${bytes(tier.bytes)}`);
  if (loading) lines.push(`Loading KV for ${count(loading)} of the waiting`);
  return lines.join("\n");
}

function showPool(part, { blocks, free_blocks, cached_blocks }) {
  const [used, cached] = blocks ? [1 - free_blocks / blocks, cached_blocks / blocks] : [0, 0];
  part(".used").style.width = `${100 * used}%`;
  part(".cached").style.width = `${100 * cached}%`;
  // Rounded one by one, the two could add up to 101.
  const inUse = Math.round(100 * used);
  const onlyCached = Math.round(100 * (used + cached)) - inUse;
  const usage = `${inUse}% in use, ${onlyCached}% cached, of ${count(blocks)} blocks`;
  setText(part(".pool span"), blocks ? usage : "An encoder keeps no KV");
}

function describeSlots({ slots, free_adapter_slots: free, adapters_in_slots: names, blocked_by }) {
  if (!slots) return "";
  const waits = blocked_by === "adapter_slot" ? " Requests wait for one." : "";
  const loaded = names.length ? ` Loaded: ${names.join(", ")}.` : "";
  return `${slots - free} of ${slots} adapter slots in use.${waits}${loaded}`;
}

function showReplica(row, replica) {
  const part = (selector) => row.querySelector(selector);
  setText(part(".id"), replica.replica_id);
  setText(part(".role"), replica.role === "both" ? "" : replica.role);
  setText(part(".state"), replica.state);
  setText(part(".model"), replica.model);
  setText(part(".slots"), describeSlots(replica));
  setText(part(".running"), count(replica.running));
  setText(part(".waiting"), count(replica.waiting));
  showPool(part, replica);
  setText(part(".tiers"), describeTiers(replica));
  const { steps, state } = replica;
  row.classList.toggle("stale", state === "no figures");
  const mean = (field) => sum(steps.map((step) => step[field])) / steps.length;
  drawSteps(part("canvas"), steps, STEP_SLOTS);
  const typical = () =>
    `${count(mean(0))} decode and ${count(mean(1))} prefill tokens a step, in ${duration(mean(2))}`;
  const none = state === "no figures" ? "" : "No step has ended in the last minute";
  setText(part(".steps span"), steps.length ? typical() : none);
}

function showReplicas({ replicas: all, models, adapters, generating }) {
  const load = (replica) => replica.running + replica.waiting;
  const byConcern = (a, b) => Boolean(b.state) - Boolean(a.state) || load(b) - load(a);
  const crowded = all.length > MAX_REPLICAS;
  const shown = crowded ? all.toSorted(byConcern).slice(0, MAX_REPLICAS) : all;
  const { rows } = $("replicas");
  while (rows.length > shown.length) $("replicas").deleteRow(-1);
  while (rows.length < shown.length) {
    $("replicas").append($("replica").content.firstElementChild.cloneNode(true));
  }
  shown.forEach((replica, index) => showReplica(rows[index], replica));

  const replicas = `${all.length} replica${all.length === 1 ? "" : "s"}`;
  const note = crowded ? ` (the ${MAX_REPLICAS} troubled or busiest are shown)` : "";
  const tuned = adapters.length ? [`${adapters.length} adapter${adapters.length === 1 ? "" : "s"}`] : [];
  setText($("models"), [...models, ...tuned, replicas + note].join(" · "));
  const [chosen, names] = [$("model").value, generating];
  if (String([...$("model").options].map((option) => option.value)) !== String(names)) {
    $("model").replaceChildren(...names.map((m) => new Option(m, m, false, m === chosen)));
  }
}

let answeredAt;

function showState(state) {
  const { diagnosis } = state;
  answeredAt = new Date();
  $("sign-in").hidden = true;
  $("main").hidden = false;
  const [worst] = diagnosis.findings;
  setStatus(diagnosis.status, worst ? TONES[worst.severity] : "good");
  showFindings(diagnosis);
  showCharts(state);
  showSources(state);
  showReplicas(state);
  offerImages(state);
}

function showStale(stale) {
  $("main").classList.toggle("stale", stale);
  $("stale").hidden = !stale;
  if (!stale) return;
  setStatus("No answer", "bad");
  const text = answeredAt
    ? `The router has not answered since ${answeredAt.toLocaleString()}. The figures are from then.`
    : "The router does not answer.";
  setText($("stale"), text);
}

// ---- The key ----

let wrongKeys = 0;
let offered = "";

// Polling rests until another key is offered, since each refusal is counted and logged.
function showLocked(status) {
  $("sign-in").hidden = false;
  $("main").hidden = true;
  if (!offered) return setStatus("Key needed", "bad");
  if (status === 403) {
    setStatus("Admin key needed", "bad");
    return setText($("key-error"), "That key is valid, but this page needs an admin's.");
  }
  const again = ++wrongKeys > 1 ? ` (try ${wrongKeys})` : "";
  const quotes = /["'‘’“”]/.test(offered) ? " Are the quotation marks part of it?" : "";
  setStatus("Wrong key", "bad");
  setText($("key-error"), `The server does not know that key${again}.${quotes}`);
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (/[\0-\x1f\x7f]/.test(key)) return setText($("key-error"), "A key has no control characters.");
  setText($("key-error"), "");
  setKey((offered = key));
  poll();
});

// ---- Polling ----

let latest = 0;
let timer;

async function fetchState() {
  const reply = await call("dashboard/state", { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return { status: reply.status, state: reply.ok ? await reply.json() : undefined };
}

// A new poll takes the place of one that is under way, whose key may be an older one.
async function poll() {
  clearTimeout(timer);
  if (document.hidden && $("sign-in").hidden) return;
  const number = ++latest;
  const { status, state } = await fetchState().catch(() => ({}));
  if (number !== latest) return;
  const locked = status === 401 || status === 403;
  showStale(!state && !locked);
  if (locked) return showLocked(status);
  timer = setTimeout(poll, POLL_MS);
  if (state) showState(state);
}

document.addEventListener("visibilitychange", () => $("sign-in").hidden && poll());
poll();
