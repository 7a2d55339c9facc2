// The page's two kinds of chart, drawn on canvases.

// A canvas cannot read a colour that depends on the theme, so the element resolves it.
function colour(canvas, name) {
  canvas.style.color = `var(--${name})`;
  return getComputedStyle(canvas).color;
}

function clear(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 4, 6, 10].find((step) => step * unit >= value);
}

// One value a second, oldest first. A second with none is null.
export function drawLine(canvas, values, format, tone) {
  const { pen, width, height } = clear(canvas);
  const [left, top, bottom] = [52, 8, height - 18];
  const most = roundUp(Math.max(0, ...values));
  const x = (index) => left + ((width - left - 3) * index) / (values.length - 1);
  const y = (value) => bottom - ((bottom - top) * value) / most;

  pen.font = "11px system-ui, sans-serif";
  pen.textAlign = "right";
  for (const level of [0, most / 2, most]) {
    pen.fillStyle = colour(canvas, "rule");
    pen.fillRect(left, y(level), width - left, 1);
    pen.fillStyle = colour(canvas, "quiet");
    pen.fillText(format(level), left - 6, y(level) + 4);
  }
  pen.fillText("now", width, height - 2);
  pen.textAlign = "left";
  pen.fillText(`${values.length} s ago`, left, height - 2);

  pen.strokeStyle = pen.fillStyle = colour(canvas, tone);
  pen.lineWidth = 2;
  pen.lineJoin = pen.lineCap = "round";
  for (const run of measuredRuns(values)) {
    drawRun(pen, run.map((index) => [x(index), y(values[index])]), bottom);
  }
}

// The indexes of each stretch of seconds that all have a value. No line joins one to the next.
function measuredRuns(values) {
  const runs = [];
  values.forEach((value, index) => {
    if (value === null) return;
    if (!index || values[index - 1] === null) runs.push([]);
    runs.at(-1).push(index);
  });
  return runs;
}

function drawRun(pen, points, bottom) {
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  pen.stroke();
  pen.lineTo(points.at(-1)[0], bottom);
  pen.lineTo(points[0][0], bottom);
  pen.globalAlpha = 0.12;
  pen.fill();
  pen.globalAlpha = 1;
  pen.beginPath();
  pen.arc(...points.at(-1), 3, 0, 2 * Math.PI);
  pen.fill();
}

// A bar for each step. The scale is a square root, or a prompt would dwarf every decode.
export function drawSteps(canvas, steps, slots) {
  const { pen, width, height } = clear(canvas);
  const most = Math.max(1, ...steps.map(([decodes, prefill]) => decodes + prefill));
  const pitch = width / slots;
  const bar = (index, tokens) => {
    const x = width - (steps.length - index) * pitch;
    pen.fillRect(x, height, Math.max(1, pitch - 1), -height * Math.sqrt(tokens / most));
  };
  pen.fillStyle = colour(canvas, "prefill");
  steps.forEach(([decodes, prefill], index) => prefill && bar(index, decodes + prefill));
  pen.fillStyle = colour(canvas, "decode");
  steps.forEach(([decodes], index) => bar(index, decodes));
}
