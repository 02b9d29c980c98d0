// What has happened to a job: its history, its attempts on one time axis, and a task's use over time.

import { h } from "./dom.js";
import { capitalised, clock, duration, number, percent, size } from "./format.js";
import { agentLink, badge, card, table } from "./parts.js";

const LOOKS = { finished: "done", failed: "out_of_service", running: "busy" };
const moment = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export function historyCard(history, traceUrl) {
  const row = ({ at_ms, message, by }, at) => ({ key: at, cells: [moment(at_ms), h("bdi", capitalised(message)), by] });
  const tools = traceUrl && h("a", { href: traceUrl, rel: "noreferrer" }, "Open its trace");
  return card("History", { id: "history", tools }, table(["When", "What", "By"], history.map(row)));
}

export function attemptsCard(attempts, now) {
  const from = Math.min(...attempts.map((it) => it.queued_at_ms));
  const whole = Math.max(1, ...attempts.map((it) => (it.ended_at_ms ?? now) - from));
  const part = (look, start, end) => h("span", { class: look, style: `left:${percent(start - from, whole)};width:${percent(end - start, whole)}` });
  const row = (it, at) => {
    const end = it.ended_at_ms ?? now;
    const start = it.started_at_ms ?? end;
    const line = h("div.bar.timeline", { "aria-hidden": "true" }, part("draining", it.queued_at_ms, start), part(LOOKS[it.state] ?? "idle", start, end));
    const times = `Waited ${duration((start - it.queued_at_ms) / 1000)}, ran ${duration((end - start) / 1000)}`;
    const outcome = [badge(it.state), it.reason && h("p.soft", it.reason.replaceAll("_", " "))];
    return { key: at, cells: [`Index ${it.index}, attempt ${it.number}`, it.agent && agentLink(it.agent), outcome, [times, line]] };
  };
  return card("Latest attempts", { id: "attempts" }, table(["Attempt", "Agent", "State", "From queue to exit"], attempts.map(row)));
}

export function useCard(samples, asked) {
  const [first, last] = [samples[0], samples.at(-1)];
  const x = (sample) => ((100 * (sample.at_ms - first.at_ms)) / Math.max(1, last.at_ms - first.at_ms)).toFixed(2);
  // A step of a moment would show noise.
  const kept = samples.filter((it, at) => at === 0 || it === last || (samples[at + 1].at_ms - it.at_ms >= 1000));
  const steps = kept.slice(1).map((it, at) => ({ ...it, from: kept[at], cpus: (1000 * (it.cpu_secs - kept[at].cpu_secs)) / Math.max(1, it.at_ms - kept[at].at_ms) }));
  const plot = (name, of, most, words) => {
    if (of(steps.at(-1)) == null) return false;
    const top = Math.max(most, ...steps.map(of));
    const path = steps.map((it) => `V${(100 - (100 * of(it)) / top).toFixed(2)}H${x(it)}`).join("");
    return h("div.plot",
      h("span.top", `${name}: ${words(of(steps.at(-1)))} of ${words(most)}`),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        h("path.area-total", { d: "M0 0H100V100H0Z" }), h("path.area-busy", { d: `M0 100${path}V100Z` })));
  };
  return card("Use over time, of the attempt above", { id: "use" },
    h("div.chart.of-task",
      plot("CPUs", (it) => it.cpus, asked.cpus, number),
      plot("Memory", (it) => it.mem_mib, asked.mem_mib, size),
      plot("GPU utilisation", (it) => it.gpu_utilisation, 100, (it) => `${it}%`)),
    last.gpu_mem_mib != null && h("p.soft", `GPU memory in use: ${size(last.gpu_mem_mib)}`),
    h("p.axis", h("span", clock(first.at_ms)), h("span", clock(last.at_ms))));
}
