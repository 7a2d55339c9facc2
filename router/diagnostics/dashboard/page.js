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
