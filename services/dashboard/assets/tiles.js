// Every GPU as a tile, by agent. Each state has a pattern as well as a colour.

import { setSetting, setting } from "./api.js";
import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { bar, card, empty, firstOf, search } from "./parts.js";

export const STATES = {
  busy: "busy",
  partial: "partly allocated",
  idle: "allocated but idle",
  offered: "offered",
  free: "free",
  draining: "draining",
  out_of_service: "out of service",
  unreachable: "unreachable",
};
/** With more agents than this, tiles are small and names are left to tooltips. */
const ROOMY_UP_TO = 48;

export const tile = (state) => h("i", { class: `gpu ${state}` });

export function tilesCard({ gpus, agent_count, tiles: { agents, matching } }) {
  const hasGpus = Object.keys(gpus).length > 0;
  const isDense = agents.length > ROOMY_UP_TO;
  const grid = h("div.agents", { class: isDense && "dense", onkeydown: moveFocus },
    agents.map((agent, at) => agentTiles(agent, at, isDense)));
  return card(hasGpus ? "GPUs by agent" : "Agents", { id: "tiles", tools: agent_count > 1 && search(`Find among ${counted(agent_count, "agent")}`) },
    hasGpus && legend(gpus),
    agents.length > 0 ? grid : empty(agent_count > 0 ? "No agent matches." : "None yet."),
    firstOf(agents.length, matching, "Pick a state or search to find the others."));
}

function legend(counts) {
  const button = ([state, name]) => {
    const isPicked = setting("state") === state;
    const onclick = () => setSetting("state", isPicked ? "" : state);
    return h("button", { "data-state": state, "aria-pressed": String(isPicked), disabled: !counts[state] && !isPicked, onclick },
      tile(state), h("b", number(counts[state] ?? 0)), " ", name);
  };
  return h("div.legend", { role: "group", "aria-label": "Show only agents with GPUs that are" }, Object.entries(STATES).map(button));
}

function agentTiles({ name, state, reserved_for, gpus, cpus_allocated }, at, isDense) {
  const remark = state !== "active" ? state : reserved_for && `for ${reserved_for}`;
  const counts = [...new Set(gpus)].map((kind) => `${gpus.filter((it) => it === kind).length} ${STATES[kind]}`);
  const title = `${name}: ${[remark, ...counts, `${cpus_allocated}% of CPUs allocated`].filter(Boolean).join(", ")}`;
  const cpus = () => bar([[state === "unreachable" ? state : "busy", cpus_allocated]], 100);
  return h("a.agent", { href: `/agents/${name}`, class: `is-${state}`, title, "aria-label": title, tabindex: at ? -1 : 0 },
    !isDense && h("span.name", h("span", name), remark && h("em", remark)),
    gpus.length > 0 ? h("span.gpus", gpus.map(tile)) : isDense && cpus(),
    !isDense && h("span.cpus", "CPU", cpus(), `${cpus_allocated}%`));
}

/** The grid is one stop for Tab, and the arrow keys move within it. */
function moveFocus(event) {
  const all = [...event.currentTarget.children];
  const perRow = all.filter((agent) => agent.offsetTop === all[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perRow, ArrowDown: perRow }[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  all[all.indexOf(event.target) + step]?.focus();
}
