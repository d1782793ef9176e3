// The tuning curve: a dot for each trial, and a line for the best so far. Time is logarithmic.
// A ring marks the winner, which need not be the lowest dot: only the finalists race again.
const FRAME = { left: 64, right: 626, top: 10, bottom: 186 };
const SLOWEST_SHOWN = 8;

export function duration(seconds) {
  const [size, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e-3, "ms"] : [1e-6, "µs"];
  return `${Number((seconds / size).toPrecision(3))} ${unit}`;
}

function add(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function drawAxes(svg, x, y, steps, low, high) {
  for (const share of [0, 1 / 3, 2 / 3, 1]) {
    const time = low * (high / low) ** share;
    add(svg, "line", { class: "grid", x1: FRAME.left, x2: FRAME.right, y1: y(time), y2: y(time) });
    add(svg, "text", { x: FRAME.left - 8, y: y(time) + 4, "text-anchor": "end" }, duration(time));
  }
  const power = 10 ** Math.floor(Math.log10(Math.max(steps / 8, 1)));
  const stride = [1, 2, 5, 10].map((each) => each * power).find((each) => steps / each <= 8);
  for (let step = stride; step <= steps; step += stride) {
    add(svg, "text", { x: x(step), y: FRAME.bottom + 30, "text-anchor": "middle" }, step);
  }
  add(svg, "text", { x: FRAME.left - 8, y: FRAME.bottom + 30, "text-anchor": "end" }, "trial");
}

export function drawCurve(svg, trials, planned, winner) {
  svg.replaceChildren();
  const times = trials.map((trial) => trial.seconds).filter(Boolean);
  if (!times.length) {
    add(svg, "text", { x: 320, y: 115, "text-anchor": "middle" }, "No trial has been timed.");
    return;
  }
  // A few hopeless candidates would flatten the rest, so they sit on the top line.
  const low = Math.min(...times) / 1.03;
  const high = Math.min(Math.max(...times), Math.max(low * SLOWEST_SHOWN, times[0])) * 1.03;
  const steps = Math.max(trials.length, planned ?? 0);
  const x = (step) => FRAME.left + ((FRAME.right - FRAME.left) * (step - 0.5)) / steps;
  const share = (time) => Math.log(Math.min(time, high) / low) / Math.log(high / low);
  const y = (time) => FRAME.bottom - (FRAME.bottom - FRAME.top) * share(time);
  drawAxes(svg, x, y, steps, low, high);

  let best = Infinity;
  let path = "";
  trials.forEach(({ seconds, status }, place) => {
    const step = place + 1;
    const mark = seconds
      ? add(svg, "circle", { cx: x(step), cy: y(seconds), r: steps > 300 ? 1.5 : 3 })
      : add(svg, "text", { class: "dropped", x: x(step), y: FRAME.bottom + 14 }, "×");
    add(mark, "title", {}, `trial ${step}: ${seconds ? duration(seconds) : status}`);
    if (seconds && seconds < best) {
      best = seconds;
      path += path ? `H${x(step)}V${y(best)}` : `M${x(step)} ${y(best)}`;
    }
  });
  add(svg, "path", { class: "best", d: `${path}H${x(trials.length)}` });
  const time = trials[winner - 1]?.seconds;
  if (time) add(svg, "ellipse", { class: "best", cx: x(winner), cy: y(time), rx: 7, ry: 7 });
}
