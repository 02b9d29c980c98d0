// Use over time, with the waiting tasks in a strip below it.

import { redraw, setting } from "./api.js";
import { h } from "./dom.js";
import { clock, counted, number } from "./format.js";
import { card, choice, empty } from "./parts.js";
import { tile } from "./tiles.js";

const SPANS = { "": 900, "3h": 10_800, "24h": 86_400 };
/** How far along the chart the pointer is, from 0 to 1. */
let pointer = null;

export const spanSecs = () => SPANS[setting("span")] ?? SPANS[""];

export function chartCard({ history, gpus }) {
  const tools = choice("Time span", "span", [["", "15m"], ["3h", "3h"], ["24h", "24h"]]);
  const chart = history.length > 1 ? draw(history, Object.keys(gpus).length > 0) : empty("Collecting the first samples…");
  return card("Use over time", { id: "use", tools }, chart);
}

function draw(samples, hasGpus) {
  const [first, last] = [samples[0], samples.at(-1)];
  const x = (sample) => (100 * (sample.at_ms - first.at_ms)) / (last.at_ms - first.at_ms);
  const highest = (of) => Math.max(1, ...samples.map(of));
  const total = (it) => (hasGpus ? it.gpus : it.cpus);
  const allocated = (it) => (hasGpus ? it.gpus_allocated : it.cpus_allocated);
  const busy = (it) => allocated(it) - it.gpus_idle;
  const waiting = (it) => it.waiting;

  const runs = [];
  samples.forEach((it, at) => (at === 0 || it.after_gap ? runs.push([it]) : runs.at(-1).push(it)));
  const area = (kind, of, top) => {
    const points = (run) => run.map((it) => `L${x(it).toFixed(2)} ${(100 - (100 * of(it)) / top).toFixed(2)}`).join("");
    return h("path", { class: `area-${kind}`, d: runs.map((run) => `M${x(run[0])} 100${points(run)}V100Z`).join("") });
  };
  const distance = (it) => Math.abs(x(it) - 100 * pointer);
  const picked = pointer === null ? last : samples.reduce((best, it) => (distance(it) < distance(best) ? it : best));
  const plot = (kind, label, top, areas) => h("div.plot", { class: kind },
    h("span.top", label),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
      areas.map(([name, of]) => area(name, of, top)),
      pointer !== null && h("line", { x1: x(picked), x2: x(picked), y1: 0, y2: 100 })));

  const [top, mostWaiting] = [highest(total), Math.ceil(highest(waiting))];
  const key = (mark, amount, name) => h("span", mark, h("b", number(Math.round(10 * amount) / 10)), ` ${name}`);
  return [
    h("p.readout",
      key(tile("busy"), busy(picked), hasGpus ? "busy" : "allocated"),
      hasGpus && key(tile("idle"), picked.gpus_idle, "idle"),
      key(tile("waiting"), picked.waiting, "waiting"),
      h("span.soft", `at ${clock(picked.at_ms)}`)),
    h("div.chart", { onpointermove: point, onpointerleave: point },
      plot("of-use", counted(top, hasGpus ? "GPU" : "CPU"), top, [["total", total], ["idle", allocated], ["busy", busy]]),
      plot("of-waits", `Waiting tasks, up to ${number(mostWaiting)}`, mostWaiting, [["waiting", waiting]])),
    h("p.axis", h("span", clock(first.at_ms)), h("span", clock(last.at_ms))),
  ];
}

function point(event) {
  const { left, width } = event.currentTarget.getBoundingClientRect();
  pointer = event.type === "pointerleave" ? null : (event.clientX - left) / width;
  redraw();
}
