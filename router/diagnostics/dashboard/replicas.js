// The table of replicas: each one's load, KV pool and recent steps.

import { drawSteps } from "./charts.js";
import { $, bytes, count, duration, setText, sum } from "./page.js";

export const MAX_REPLICAS = 64;
const STEP_SLOTS = 120;
const TIERS = { host: "Host memory", disk: "Disk" };

function describeTiers({ tiers, loading }) {
  const line = (tier) => `${TIERS[tier.name]}: ${count(100 * tier.used)}% of ${bytes(tier.bytes)}`;
  const lines = tiers.map(line);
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

export function showReplicas({ replicas: all }) {
  const load = (replica) => replica.running + replica.waiting;
  const byConcern = (a, b) => Boolean(b.state) - Boolean(a.state) || load(b) - load(a);
  const shown = all.length > MAX_REPLICAS ? all.toSorted(byConcern).slice(0, MAX_REPLICAS) : all;
  const { rows } = $("replicas");
  while (rows.length > shown.length) $("replicas").deleteRow(-1);
  while (rows.length < shown.length) {
    $("replicas").append($("replica").content.firstElementChild.cloneNode(true));
  }
  shown.forEach((replica, index) => showReplica(rows[index], replica));
}
