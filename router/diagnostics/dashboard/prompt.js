// The form that tries a prompt.

import { imageUrl, withImageName } from "./image.js";
import { $, call, duration, element } from "./page.js";

let running;

// An unchanged list is left alone, or a menu that is open would close.
export function offerModels({ generating }) {
  const menu = $("model");
  if (String([...menu.options].map((option) => option.value)) === String(generating)) return;
  const chosen = menu.value;
  menu.replaceChildren(...generating.map((name) => new Option(name, name, false, name === chosen)));
}

async function post(path, body, signal) {
  const reply = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => ({})); // a proxy's is not JSON
  throw new Error(refusal.error?.message ?? `The server answered ${reply.status}.`);
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((l) => JSON.parse(l.slice(6)));
  }
}

function showReceipt({ receipt, finish_reason }, usage, context) {
  const full = finish_reason === "length" && usage.total_tokens >= context;
  const entries = {
    "Finish reason": finish_reason + (full ? " (the context is full)" : ""),
    Replica: receipt.replica,
    "Routed by": receipt.route_reason,
    "Prompt tokens": `${usage.prompt_tokens} (${usage.prompt_tokens_details.cached_tokens} cached)`,
    "From host or disk": receipt.restored_tokens,
    "From a peer": receipt.transferred_tokens,
    "Output tokens": usage.completion_tokens,
    Prepare: duration(receipt.prepare_seconds),
    Queue: duration(receipt.queue_seconds),
    Prefill: duration(receipt.prefill_seconds),
    Decode: duration(receipt.decode_seconds),
    "Drafts accepted": `${receipt.accepted_tokens} of ${receipt.drafted_tokens}`,
    Preemptions: receipt.preemptions,
    Migrations: receipt.migrations,
    Seed: receipt.seed,
    "Request id": receipt.request_id,
  };
  const entry = ([name, value]) => element("div", element("dt", name), element("dd", value));
  $("receipt").replaceChildren(...Object.entries(entries).map(entry));
}

// The view follows the stream, unless the reader has scrolled back.
function appendToAnswer(text) {
  const answer = $("answer");
  const atEnd = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 4;
  const inView = answer.getBoundingClientRect().bottom <= innerHeight + 1;
  answer.append(text);
  if (atEnd) answer.scrollTop = answer.scrollHeight;
  if (atEnd && inView && answer.getBoundingClientRect().bottom > innerHeight) {
    answer.scrollIntoView({ block: "end" });
  }
}

async function contentOf(text) {
  const url = await imageUrl();
  if (!url) return text;
  return [{ type: "image_url", image_url: { url } }, ...(text ? [{ type: "text", text }] : [])];
}

async function generate(signal) {
  const [prompt, chat] = [$("prompt").value, $("mode").value === "chat"];
  const input = {
    model: $("model").value,
    ...(chat ? { messages: [{ role: "user", content: await contentOf(prompt) }] } : { prompt }),
  };
  const { count, max_model_len: context } = await (await post("tokenize", input, signal)).json();
  const body = {
    ...input,
    // With no room at all, the server's refusal says so best.
    max_tokens: Math.max(1, Math.min($("length").valueAsNumber, context - count)),
    stream: true,
    stream_options: { include_usage: true },
  };
  const reply = await post(chat ? "v1/chat/completions" : "v1/completions", body, signal);
  let finished;
  for await (const { error, choices, usage } of events(reply)) {
    if (error) throw new Error(error.message);
    const [choice] = choices;
    const { reasoning, content } = choice?.delta ?? {};
    appendToAnswer(choice?.text ?? (reasoning ?? "") + (content ?? ""));
    if (choice?.receipt) finished = choice;
    if (usage && finished) showReceipt(finished, usage, context);
  }
  if (!finished) throw new Error("The stream ended before the reply did.");
}

function setRunning(controller) {
  running = controller;
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
}

// The first click's request may be over before the second click comes.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("stop").addEventListener("click", () => running.abort());

$("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  setRunning(new AbortController());
  for (const id of ["answer", "outcome", "receipt"]) $(id).replaceChildren();
  $("answer").scrollIntoView({ block: "nearest" });
  try {
    await generate(running.signal);
  } catch (error) {
    const stopped = running.signal.aborted;
    // fetch throws a TypeError for every fault of the network.
    const reason = error instanceof TypeError ? "The connection was lost." : error.message;
    $("outcome").className = stopped ? "quiet" : "bad";
    $("outcome").textContent = stopped ? "Stopped." : withImageName(reason);
  }
  setRunning(undefined);
});
