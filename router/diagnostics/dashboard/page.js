// What the page's parts share. Text from the server only ever becomes text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

// To write the same text again would drop a selection, and a screen reader would say it again.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const sum = (values) => values.reduce((a, b) => a + b, 0);

export const count = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const duration = (seconds) =>
  seconds < 1 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`;

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${count(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Never in the browser's storage, which any other page of this origin could read.
let key = "";

export function setKey(text) {
  // A header holds bytes, and the server reads them as UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(text));
}

export function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(path, { ...options, headers });
}
