// The image that goes with a prompt: picked, pasted or dropped.

import { $, setText } from "./page.js";

let chosen; // a promise of its data URL, which is also all that the page's policy lets it show
let takers = [];
let mostBytes;

const isOffered = () => takers.includes($("model").value) && $("mode").value === "chat";

// Undefined if the prompt has none. A hidden image is kept, and not sent.
export const imageUrl = () => (isOffered() ? chosen : undefined);

// An error calls the image by its place in the request, which the page's user has never seen.
export function withImageName(error) {
  const name = () => $("image-name").textContent;
  return imageUrl() ? error.replace(/^messages\[0\]\.content\[0\]:/, name) : error;
}

export function offerImages({ image_models, most_image_bytes }) {
  [takers, mostBytes] = [image_models, most_image_bytes];
  show();
}

function show() {
  $("image").hidden = !isOffered();
  $("chosen").hidden = !chosen;
  $("prompt").required = !imageUrl();
}

function tell(problem) {
  $("outcome").className = "bad";
  setText($("outcome"), problem);
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

// A file of no known type is left for the server to judge.
function problemWith(files) {
  const [{ name, size, type }] = files;
  if (!takers.includes($("model").value)) return "This model takes no images.";
  if (!isOffered()) return "An image goes only with a chat.";
  if (files.length > 1) return "This box takes one image at a time.";
  if (type && !type.startsWith("image/")) return `${name} is not an image.`;
  return size > mostBytes ? `${name} is larger than ${mostBytes / 2 ** 20} MiB.` : "";
}

async function choose(files) {
  const [problem, file] = [problemWith(files), files[0]];
  tell(problem);
  if (problem) return;
  const reading = (chosen = read(file));
  $("preview").removeAttribute("src");
  setText($("image-name"), file.name);
  show();
  try {
    const url = await reading;
    if (chosen === reading) $("preview").src = url;
  } catch (error) {
    tell(error.message);
    if (chosen === reading) remove();
  }
}

function remove() {
  chosen = undefined;
  $("preview").removeAttribute("src");
  show();
}

for (const id of ["model", "mode"]) $(id).addEventListener("change", show);
$("add-image").addEventListener("click", () => $("image-file").click());
$("remove-image").addEventListener("click", () => {
  remove();
  $("add-image").focus();
});
$("image-file").addEventListener("change", ({ target }) => {
  if (target.files.length) choose([...target.files]);
  target.value = ""; // or the same file could not be picked again
});

// Text that is copied from a document comes with a picture of itself.
$("try").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  choose(files);
});

// Anywhere on the page, since the browser would otherwise leave it for the file.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (kind === "drop" && event.dataTransfer.files.length) {
      choose(event.dataTransfer.files);
      $("try").scrollIntoView({ block: "nearest" });
    }
  });
}
