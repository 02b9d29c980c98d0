// One agent: its GPUs, its resources and its tasks.

import { request } from "./api.js";
import { h } from "./dom.js";
import { KINDS, number, size } from "./format.js";
import { badge, bar, card, facts, heading, holderLink, prose, table, tasksCard } from "./parts.js";
import { STATES, tile } from "./tiles.js";

export const agent = (name) => ({
  title: `Agent ${name}`,
  load: () => request(`/api/agents/${name}`),
  draw: ({ agent, gpu_states, tasks }) => [
    heading("Agent", agent.name, badge(agent.state)),
    agent.notices.map((notice) => h("p.callout.warn", prose(notice))),
    h("div.columns.even", resourcesCard(agent), machineCard(agent)),
    agent.gpus.length > 0 && gpusCard(agent.gpus, gpu_states, tasks.rows),
    tasksCard(tasks),
  ],
});

function resourcesCard({ total, used, offered }) {
  const meter = (name, amount, of) => {
    const [all, held, open] = [total, used, offered].map((amounts) => of(amounts) ?? 0);
    const text = `${amount(held)} of ${amount(all)}${open > 0 ? `, and ${amount(open)} offered` : ""}`;
    return all > 0 && h("div", h("p", h("span", name), h("span.soft", text)), bar([["busy", held], ["offered", open]], all));
  };
  return card("Allocated", { id: "resources" }, h("div.meters",
    Object.entries(KINDS).map(([kind, { name, amount }]) => meter(name, amount, (it) => it[kind])),
    Object.keys(total.custom).map((name) => meter(name, number, (it) => it.custom[name]))));
}

function machineCard({ hostname, address, shard, reserved_for, attributes }) {
  const pairs = [["Hostname", hostname], ["Address", address], ["Shard", shard], ["Reserved for", reserved_for]];
  return card("Machine", { id: "machine" }, facts([...pairs, ...Object.entries(attributes)]));
}

function gpusCard(gpus, states, tasks) {
  const reading = (amount, whole, text) => (amount == null ? h("span.soft", "no reading") : [text(), bar([["busy", amount]], whole)]);
  const row = (gpu, at) => ({
    key: gpu.uuid,
    cells: [
      [`${gpu.minor} · ${gpu.model}${gpu.mig ? ` MIG ${gpu.mig}` : ""}`, h("p.soft", gpu.uuid)],
      [h("span.state", tile(states[at]), STATES[states[at]]), gpu.fault && h("p.soft", prose(gpu.fault))],
      reading(gpu.utilisation, 100, () => `${gpu.utilisation}%`),
      reading(gpu.mem_used_mib, gpu.mem_mib, () => size(gpu.mem_used_mib) + (gpu.mem_mib ? ` of ${size(gpu.mem_mib)}` : "")),
      tasks.filter(({ task }) => task.gpus.includes(gpu.uuid)).map((holder) => h("p", holderLink(holder))),
    ],
  });
  return card("GPUs", { id: "gpus" }, table(["GPU", "State", "Utilisation", "Memory", "Held by"], gpus.map(row)));
}
