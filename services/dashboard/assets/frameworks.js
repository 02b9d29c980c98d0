// Frameworks, with those that hoard offers or only decline them first.

import { request } from "./api.js";
import { h } from "./dom.js";
import { capitalised, counted, number, resources } from "./format.js";
import { badge, bar, card, empty, facts, findings, firstOf, frameworkLink, heading, table, tasksCard } from "./parts.js";
import { tile } from "./tiles.js";

const CONDUCT = {
  hoards: {
    name: "hoards offers",
    tone: "bad",
    advice: "It leaves offers unanswered or is slow to answer, and nobody else can use them meanwhile. Tender recalls them and sends it fewer. It should answer at once, or declare its demand.",
  },
  only_declines: {
    name: "only declines",
    tone: "warn",
    advice: "It has declined every recent offer. If it has no work, that is harmless. If it has, no offer suits it, and it should declare its demand.",
  },
};
const OUTCOMES = [["accepted", "busy"], ["declined", "waiting"], ["lapsed", "idle"]];

const idOf = ({ user, framework }) => `${user}.${framework}`;
const answered = (counts) => counts.accepted + counts.declined + counts.lapsed;
const meanHold = (counts) => answered(counts) > 0 && `${number(counts.held_secs / answered(counts))}s`;
const badges = ({ state, conduct }) => [CONDUCT[conduct] && badge(CONDUCT[conduct].name, CONDUCT[conduct].tone), " ", badge(state)];

function outcomes(counts) {
  if (answered(counts) === 0) return h("span.soft", "none");
  const shown = OUTCOMES.filter(([name]) => counts[name] > 0);
  return [
    h("p.readout", shown.map(([name, look]) => h("span", tile(look), `${number(counts[name])} ${name}`))),
    bar(shown.map(([name, look]) => [look, counts[name]]), answered(counts)),
  ];
}

export const frameworks = () => ({
  title: "Frameworks",
  load: () => request("/api/frameworks"),
  draw({ frameworks, count }) {
    const row = (it) => ({
      key: idOf(it),
      tone: CONDUCT[it.conduct]?.tone,
      cells: [
        [frameworkLink(idOf(it)), h("p.soft", idOf(it) === "_tender.batch" ? "the job queue" : it.roles.join(", "))],
        badges(it),
        [number(it.tasks), it.waiting > 0 && h("p.soft", `${number(it.waiting)} waiting`)],
        resources(it.used),
        resources(it.offered),
        outcomes(it.lately),
        meanHold(it.lately),
      ],
    });
    const columns = ["Framework", "State", "Tasks", "In tasks", "In offers", "Recent offers", "Mean hold"];
    return [
      heading("Cluster", "Frameworks"),
      card(counted(count, "framework"), { id: "frameworks" },
        count > 0 ? table(columns, frameworks.map(row)) : empty("None has subscribed."),
        firstOf(frameworks.length, count, "`tender frameworks` lists them all.")),
    ];
  },
});

export const framework = (id) => ({
  title: `Framework ${id}`,
  load: () => request(`/api/frameworks/${id}`),
  draw({ framework: it, why, tasks }) {
    const conduct = CONDUCT[it.conduct];
    const want = ({ want, summary, causes }) => h("div.want", h("strong", want && [h("bdi", want), ": "], want ? summary : capitalised(summary)), findings(causes));
    return [
      heading("Framework", idOf(it), badges(it)),
      conduct && h("p.callout", { class: conduct.tone }, conduct.advice),
      h("div.columns.even",
        card("Holdings", { id: "holdings" }, facts([
          ["Roles", it.roles.join(", ")],
          ["Gets", it.declared ? "offers for its wants" : "classic offers"],
          [`In ${it.tasks > 0 ? counted(it.tasks, "task") : "tasks"}`, resources(it.used)],
          [`In ${it.open_offers > 0 ? counted(it.open_offers, "open offer") : "offers"}`, resources(it.offered)],
          ["Waiting", it.waiting > 0 && counted(it.waiting, "task")],
        ])),
        card("Offers", { id: "offers" }, facts([
          ["Recent", outcomes(it.lately)],
          ["Since its server took over", outcomes(it.offers)],
          ["Mean hold, recently", meanHold(it.lately)],
        ]))),
      card("How it stands", { id: "standing" }, findings(why.causes), why.wants.map(want)),
      tasksCard(tasks),
    ];
  },
});
