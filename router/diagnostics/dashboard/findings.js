// The doctor's card. Its nodes last from poll to poll, so that their text can be selected.

import { $, setText } from "./page.js";

const MAX_NAMED = 8;

const cards = new Map(); // by code and model

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function seenOn(replicas) {
  const more = replicas.length > MAX_NAMED ? ` and ${replicas.length - MAX_NAMED} more` : "";
  return replicas.length ? `Seen on ${replicas.slice(0, MAX_NAMED).join(", ")}${more}` : "";
}

function fill(card, { code, severity, title, evidence, advice, flag, value, replicas }) {
  card.className = `finding ${severity}`;
  card.dataset.code = code;
  for (const [selector, text] of Object.entries({
    h3: title,
    ".evidence": evidence,
    ".advice": advice,
    code: `${flag ?? ""} ${value ?? ""}`.trim(),
    ".replicas": seenOn(replicas),
  })) {
    const node = card.querySelector(selector);
    if (!isSelected(node)) setText(node, text);
  }
}

// A node that is moved loses its selection, so the others move around that one.
function arrange(list, wanted) {
  if (wanted.every((card, index) => list.children[index] === card)) return;
  const fixed = wanted.findIndex((card) => card.isConnected && isSelected(card));
  if (fixed < 0) return list.append(...wanted);
  wanted[fixed].before(...wanted.slice(0, fixed));
  wanted[fixed].after(...wanted.slice(fixed + 1));
}

export function showFindings({ findings, summary }) {
  const wanted = findings.map((finding) => {
    const id = `${finding.code} ${finding.model}`;
    if (!cards.has(id)) cards.set(id, $("finding").content.firstElementChild.cloneNode(true));
    fill(cards.get(id), finding);
    return cards.get(id);
  });
  for (const [id, card] of cards) {
    if (wanted.includes(card)) continue;
    card.remove();
    cards.delete(id);
  }
  arrange($("findings"), wanted);
  setText($("summary"), summary);
}
