// Pieces that several pages use.

import { setSetting, setting } from "./api.js";
import { h } from "./dom.js";
import { capitalised, duration, number, percent, resources } from "./format.js";

const TONES = {
  running: "good", active: "good", finished: "done",
  queued: "warn", staging: "warn", draining: "warn", silent: "warn",
  failed: "bad", unreachable: "bad", lost: "bad",
};

const path = (...parts) => `/${parts.map(encodeURIComponent).join("/")}`;
export const agentLink = (name) => h("a", { href: path("agents", name) }, name);
export const frameworkLink = (id) => h("a", { href: path("frameworks", id) }, id);
export const jobLink = ({ id, name }) => h("a", { href: path("jobs", id) }, h("span.id", id), " ", h("bdi", name));
export const loginLink = (text) => h("a", { href: `/login?next=${encodeURIComponent(location.pathname)}` }, text);

export const badge = (text, tone = TONES[text]) => h("span.badge", { class: tone }, text);
export const empty = (...text) => h("p.empty", text);

/** Tender's messages put commands between backticks. */
export const prose = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));

export function card(title, { id, tools }, ...content) {
  return h("section.card", { id, key: id }, h("div.card-head", h("h2", title), tools), content);
}

export const heading = (kind, name, ...badges) => h("div.heading", h("p.kind", kind), h("h1", name), badges);

/** On a phone each row becomes a block, whose cells are labelled with their column's name. */
export function table(columns, rows) {
  const cell = (content, at) => h("td", { "data-label": columns[at] }, h("div", content));
  return h("table",
    h("thead", h("tr", columns.map((name) => h("th", { scope: "col" }, name)))),
    h("tbody", rows.map(({ key, tone, cells }) => h("tr", { key, class: tone }, cells.map(cell)))));
}

/** Pairs with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h("dl.facts", known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/** Each part is a class and an amount. `mark` draws a line at that amount. */
export function bar(parts, whole, mark) {
  const shown = parts.filter(([, amount]) => amount > 0);
  return h("div.bar", { "aria-hidden": "true" },
    shown.map(([kind, amount]) => h("span", { class: kind, style: `width:${percent(amount, whole)}` })),
    mark != null && h("b", { style: `left:${percent(mark, whole)}` }));
}

export function search(label) {
  const oninput = (event) => setSetting("find", event.target.value);
  return h("input", { type: "search", placeholder: label, "aria-label": label, value: setting("find"), oninput });
}

/** Buttons that give a setting one of these values. */
export function choice(label, name, options) {
  const button = ([value, text]) =>
    h("button", { "aria-pressed": String(setting(name) === value), onclick: () => setSetting(name, value) }, text);
  return h("div.choice", { role: "group", "aria-label": label }, options.map(button));
}

export const findings = (all) => h("ul.findings", all.map(({ message }) => h("li", prose(message))));

export function obstacle({ obstacle: { label, message }, findings: all, start }) {
  const others = all.filter((finding) => finding.message !== message);
  return [
    h("strong", capitalised(label)),
    h("p.soft", prose(message)),
    start && h("p.soft", `Likely to start ${start.earliest_secs < 1 ? "within" : `in ${duration(start.earliest_secs)} to`} ${duration(Math.max(start.latest_secs, 1))}.`),
    others.length > 0 && h("details", h("summary", `${others.length} more`), findings(others)),
  ];
}

export function firstOf(shown, count, advice) {
  return shown < count && h("p.foot", `Showing ${number(shown)} of ${number(count)}. `, prose(advice));
}

export const holderLink = ({ task, job }) => (job ? jobLink(job) : frameworkLink(`${task.user}.${task.framework}`));

export function tasksCard({ rows, count, problem }) {
  const row = ({ task, job }) => ({
    key: task.launch,
    cells: [task.task, holderLink({ task, job }), task.user, task.role, agentLink(task.agent), resources(task.resources), badge(task.state)],
  });
  return card("Live tasks", { id: "tasks" },
    count > 0 ? table(["Task", "Of", "User", "Role", "Agent", "Holds", "State"], rows.map(row)) : empty(problem ?? "None."),
    firstOf(rows.length, count, "`tender tasks` lists them all."));
}
