// The first page: are my GPUs busy, and if not, why?

import { query, request, setting } from "./api.js";
import { chartCard, spanSecs } from "./chart.js";
import { h } from "./dom.js";
import { KINDS, counted, duration, needs } from "./format.js";
import { bar, card, empty, firstOf, frameworkLink, jobLink, obstacle, prose, table } from "./parts.js";
import { tile, tilesCard } from "./tiles.js";

export const overview = () => ({
  title: "Overview",
  load: () => request(`/api/overview${query({ find: setting("find"), state: setting("state"), span_secs: spanSecs() })}`),
  draw: (data) => [
    summary(data),
    tilesCard(data),
    h("div.columns", queueCard(data), h("div.stack", chartCard(data), rolesCard(data))),
  ],
});

function summary({ headline, notes, total, used }) {
  const note = ({ state, path, subject, text }) => h("li", tile(state), h("span", h("a", { href: path }, h("bdi", subject)), " ", prose(text)));
  const meter = (kind) => {
    const { name, amount } = KINDS[kind];
    return h("div", h("p", h("span", name), h("span.soft", `${amount(used[kind])} of ${amount(total[kind])}`)), bar([["busy", used[kind]]], total[kind]));
  };
  const kinds = ["gpus", "cpus", "mem_mib"].filter((kind) => total[kind] > 0);
  return h("section.summary", { id: "summary" },
    h("div",
      h("h1", headline.answer),
      h("p.because", { class: headline.is_wasteful && "wasteful" }, prose(headline.because)),
      h("ul.notes", notes.map(note))),
    kinds.length > 0 && h("div.meters", h("p.kind", "Allocated"), kinds.map(meter)));
}

function queueCard({ waits, queue }) {
  const row = (wait) => {
    const { job, framework, want, waited_secs } = wait;
    const count = job?.tasks.queued > 1 ? `${job.tasks.queued} × ` : "";
    const about = job ? [job.user, job.role !== job.user && ` in ${job.role}`, waited_secs != null && `, for ${duration(waited_secs)}`] : ["want ", h("bdi", want)];
    const who = [job ? jobLink(job) : frameworkLink(framework), h("p", count, needs(wait)), h("p.soft", about)];
    const like = job && queue.like_jobs[job.id];
    if (like) who.push(h("p", h("a", { href: `/jobs${query({ state: "queued", find: job.user })}` }, `and ${counted(like, "more job")} like it`)));
    return { key: job?.id ?? `${framework} ${want}`, cells: [who, obstacle(wait)] };
  };
  const counts = [[queue.jobs, "job"], [queue.frameworks, "framework"]].filter(([count]) => count > 0);
  const tools = h("span.soft", counts.map(([count, noun]) => counted(count, noun)).join(", "));
  const frameworksLeft = queue.frameworks - new Set(waits.map((wait) => wait.framework).filter(Boolean)).size;
  return card("Queue", { id: "queue", tools },
    waits.length > 0 ? table(["Waiting", "Why"], waits.map(row)) : counts.length === 0 && empty("Nothing is waiting."),
    queue.unexplained_jobs > 0 && h("p.foot", h("a", { href: "/jobs?state=queued" }, counted(queue.unexplained_jobs, "more job"))),
    frameworksLeft > 0 && h("p.foot", h("a", { href: "/frameworks" }, counted(frameworksLeft, "more framework"))));
}

function rolesCard({ roles, role_count, total }) {
  const tools = h("span.soft", h("b.mark"), " entitlement");
  return card("Roles", { id: "roles", tools },
    roles.length > 0 ? h("ul.roles", roles.map((role) => roleShare(role, total))) : empty("No role holds or waits for anything."),
    firstOf(roles.length, role_count, "`tender roles` lists them all."));
}

/** In the resource that the role holds most of, which is the one that its share is measured by. */
function roleShare(role, total) {
  const kinds = Object.keys(KINDS).filter((kind) => total[kind] > 0);
  const part = (kind) => role.used[kind] / total[kind];
  const kind = kinds.reduce((most, it) => (part(it) > part(most) ? it : most), kinds[0] ?? "cpus");
  const { amount, describe } = KINDS[kind];
  const [used, due] = [role.used[kind], role.entitlement[kind]];
  const named = (spec) => Object.keys(KINDS).filter((it) => spec[it] != null).map((it) => KINDS[it].describe(spec[it])).join(", ");
  const settings = [
    role.weight !== 1 && `weight ${role.weight}`,
    named(role.guarantee) && `guarantee ${named(role.guarantee)}`,
    named(role.limit) && `limit ${named(role.limit)}`,
  ];
  return h("li", { style: `--depth:${role.name.split("/").length - 1}` },
    h("p", h("span.role", h("strong", role.name), h("span.soft", settings.filter(Boolean).join(" · "))),
      h("span", describe(used), h("span.soft", `, entitled to ${amount(due)}`))),
    bar([["busy", used], ["offered", role.offered[kind]]], total[kind], due));
}
