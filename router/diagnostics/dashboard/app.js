// Polls the router and fills in the page. Text from the server only ever becomes text nodes.

import { count, drawLine, drawSteps, duration } from "./charts.js";

const POLL_MS = 1000;
const SMOOTHING_SECONDS = 5;
const STEP_SLOTS = 120;
const MOST_REPLICAS = 64;
const MAX_TOKENS = 128;

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const percent = (share) => `${Math.round(100 * share)}%`;

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

// Never in the browser's storage, which /docs shares with a script that it loads from a CDN.
let key = "";

function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(path, { ...options, headers });
}

function setStatus(text, tone) {
  $("status").textContent = text;
  $("status").className = `pill ${tone}`;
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
  const mean = (top, bottom) => (seconds) =>
    total(seconds, bottom) ? total(seconds, top) / total(seconds, bottom) : null;
  for (const [id, measure, format] of [
    ["throughput", (seconds) => total(seconds, "tokens") / SMOOTHING_SECONDS, count],
    ["first-token", mean("first_token_seconds", "first_tokens"), duration],
    ["gap", mean("gap_seconds", "gaps"), duration],
  ]) {
    const values = windows.map(measure);
    drawLine($(id), values, format);
    $(`${id}-now`).textContent = values.at(-1) === null ? "–" : format(values.at(-1));
  }
}

function showReplica(row, replica) {
  const part = (selector) => row.querySelector(selector);
  const used = 1 - replica.free_blocks / replica.blocks;
  const cached = replica.cached_blocks / replica.blocks;
  part(".id").textContent = replica.replica_id + (replica.draining ? " (draining)" : "");
  part(".model").textContent = replica.model;
  part(".running").textContent = count(replica.running);
  part(".waiting").textContent = count(replica.waiting);
  part(".used").style.width = `${100 * used}%`;
  part(".cached").style.width = `${100 * cached}%`;
  part(".pool span").textContent =
    `${percent(used)} in use, ${percent(cached)} cached, of ${count(replica.blocks)} blocks`;
  const { steps } = replica;
  const mean = (field) => sum(steps.map((step) => step[field])) / steps.length;
  drawSteps(part("canvas"), steps, STEP_SLOTS);
  part(".steps span").textContent = steps.length
    ? `${count(mean(0))} decode and ${count(mean(1))} prefill tokens a step, in ${duration(mean(2))}`
    : "No step in the last minute";
}

function showReplicas(all) {
  const load = (replica) => replica.running + replica.waiting;
  const crowded = all.length > MOST_REPLICAS;
  const shown = crowded ? all.toSorted((a, b) => load(b) - load(a)).slice(0, MOST_REPLICAS) : all;
  const rows = shown.map(() => $("replica").content.firstElementChild.cloneNode(true));
  $("replicas").replaceChildren(...rows);
  rows.forEach((row, index) => showReplica(row, shown[index]));

  const models = [...new Set(all.map((replica) => replica.model))].sort();
  const replicas = `${all.length} replica${all.length === 1 ? "" : "s"}`;
  const note = crowded ? ` (the ${MOST_REPLICAS} busiest are shown)` : "";
  $("models").textContent = [...models, replicas + note].join(" · ");
  if (String([...$("model").options].map((option) => option.value)) !== String(models)) {
    $("model").replaceChildren(...models.map((model) => new Option(model, model)));
  }
}

let shownDiagnosis;

function showDiagnosis({ findings, busy_seconds }) {
  const plural = findings.length === 1 ? "" : "s";
  if (findings.length) setStatus(`${findings.length} finding${plural}`, "warn");
  else setStatus("Healthy", "good");
  const cards = findings.map(({ title, evidence, advice, flag, value }) => {
    const card = element("div", element("h3", title), element("p", evidence), element("p", advice));
    if (flag) card.append(element("code", `${flag} ${value ?? ""}`));
    card.className = "finding";
    return card;
  });
  const allWell = busy_seconds
    ? "Nothing has held requests back in the last minute."
    : "The server has been idle for the last minute.";
  const fresh = element("div", ...(cards.length ? cards : [element("p", allWell)]));
  // Left alone if it is the same, so that a flag can be selected and copied.
  if (fresh.textContent !== shownDiagnosis) $("findings").replaceChildren(fresh);
  shownDiagnosis = fresh.textContent;
}

async function refresh() {
  const reply = await call("dashboard/state");
  const locked = reply.status === 401;
  $("sign-in").hidden = !locked;
  document.querySelector("main").hidden = locked;
  if (locked) return setStatus(key ? "Wrong key" : "Key needed", "bad");
  const state = await reply.json();
  showCharts(state);
  showReplicas(state.replicas);
  showDiagnosis(state.diagnosis);
}

async function poll() {
  if (!document.hidden) await refresh().catch(() => setStatus("No answer", "bad"));
  setTimeout(poll, POLL_MS);
}

// ---- Trying a prompt ----

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((l) => JSON.parse(l.slice(6)));
  }
}

function showReceipt(receipt, usage) {
  const entries = {
    Replica: receipt.replica,
    "Routed by": receipt.route_reason,
    "Prompt tokens": `${usage.prompt_tokens} (${usage.prompt_tokens_details.cached_tokens} cached)`,
    "Output tokens": usage.completion_tokens,
    Queue: duration(receipt.queue_seconds),
    Prefill: duration(receipt.prefill_seconds),
    Decode: duration(receipt.decode_seconds),
    "Drafts accepted": `${receipt.accepted_tokens} of ${receipt.drafted_tokens}`,
    Preemptions: receipt.preemptions,
    Migrations: receipt.migrations,
    Seed: receipt.seed,
  };
  const entry = ([name, value]) => element("div", element("dt", name), element("dd", value));
  $("receipt").replaceChildren(...Object.entries(entries).map(entry));
}

async function generate(signal) {
  const [prompt, chat] = [$("prompt").value, $("mode").value === "chat"];
  const body = JSON.stringify({
    model: $("model").value,
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: MAX_TOKENS,
    stream: true,
    stream_options: { include_usage: true },
  });
  const path = chat ? "v1/chat/completions" : "v1/completions";
  const reply = await call(path, { method: "POST", body, signal });
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  let receipt;
  for await (const { error, choices, usage } of events(reply)) {
    if (error) throw new Error(error.message);
    const [choice] = choices;
    $("answer").append(choice?.text ?? choice?.delta?.reasoning ?? choice?.delta?.content ?? "");
    receipt ??= choice?.receipt;
    if (usage && receipt) showReceipt(receipt, usage);
  }
}

let running;

$("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  $("send").textContent = "Stop";
  $("answer").className = $("answer").textContent = $("receipt").textContent = "";
  try {
    await generate(running.signal);
  } catch (error) {
    if (!running.signal.aborted) {
      $("answer").className = "bad";
      $("answer").textContent = error.message;
    }
  }
  running = undefined;
  $("send").textContent = "Send";
});

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  $("key").value = "";
});

poll();
