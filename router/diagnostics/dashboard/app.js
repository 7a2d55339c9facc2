// Polls the router and fills in the page.

import { drawLine } from "./charts.js";
import { showFindings } from "./findings.js";
import { offerImages } from "./image.js";
import { $, call, count, duration, setKey, setText, sum } from "./page.js";
import { offerModels } from "./prompt.js";
import { MAX_REPLICAS, showReplicas } from "./replicas.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000; // the router waits less than this for a scheduler or its own processes
const SMOOTHING_SECONDS = 5;
const TONES = { outage: "bad", warning: "warn", tuning: "warn", notice: "plain" };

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

function showModels({ replicas, models, adapters }) {
  const counted = ({ length }, noun) => `${length} ${noun}${length === 1 ? "" : "s"}`;
  const crowded = replicas.length > MAX_REPLICAS;
  const note = crowded ? ` (the ${MAX_REPLICAS} troubled or busiest are shown)` : "";
  const tuned = adapters.length ? [counted(adapters, "adapter")] : [];
  setText($("models"), [...models, ...tuned, counted(replicas, "replica") + note].join(" · "));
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
  showModels(state);
  offerModels(state);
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
