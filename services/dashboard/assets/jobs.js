// The list of jobs, and one job.

import { query, request, setting } from "./api.js";
import { h } from "./dom.js";
import { capitalised, counted, duration, needs, number, size } from "./format.js";
import { PrivatePart } from "./logs.js";
import { agentLink, badge, bar, card, choice, empty, facts, findings, firstOf, heading, jobLink, obstacle, search, table, tasksCard } from "./parts.js";

const STATES = ["queued", "running", "finished", "failed", "cancelled"];
const LOOKS = { finished: "done", failed: "out_of_service", cancelled: "draining", running: "busy" };

function progress(tasks) {
  const counts = STATES.filter((state) => tasks[state] > 0).map((state) => `${number(tasks[state])} ${state}`);
  return [counts.join(", "), tasks.total > 1 && bar(Object.entries(LOOKS).map(([state, look]) => [look, tasks[state]]), tasks.total)];
}

const ago = (ms, now) => ms != null && `${duration((now - ms) / 1000)} ago`;

export const jobs = () => ({
  title: "Jobs",
  load: () => request(`/api/jobs${query({ find: setting("find"), state: setting("state") })}`),
  draw({ jobs, matching, counts, now_ms }) {
    const row = (job) => ({
      key: job.id,
      cells: [jobLink(job), badge(job.state), job.user, job.role, needs(job), progress(job.tasks), ago(job.submitted_at_ms, now_ms)],
    });
    const states = STATES.map((state) => [state, `${capitalised(state)} ${number(counts[state] ?? 0)}`]);
    return [
      heading("Cluster", "Jobs"),
      card(counted(matching, "job"), { id: "jobs", tools: search("Find by id, name, user or role") },
        choice("State", "state", [["", "All"], ...states]),
        matching > 0 ? table(["Job", "State", "User", "Role", "Each task", "Tasks", "Submitted"], jobs.map(row)) : empty("No job matches."),
        firstOf(jobs.length, matching, "Search to find the others.")),
    ];
  },
});

export function job(id) {
  const privatePart = new PrivatePart(id);
  return {
    title: `Job ${id}`,
    async load(session) {
      const [data] = await Promise.all([request(`/api/jobs/${id}`), privatePart.load(session)]);
      return data;
    },
    draw: ({ job, wait, causes, tasks, now_ms }) => [
      heading(`Job ${job.id}`, h("bdi", job.name), badge(job.state)),
      h("div", { id: "why" },
        job.message !== "" && h("p.callout.warn", capitalised(job.message)),
        wait ? h("div.callout.warn", obstacle(wait)) : causes.length > 0 && h("div.callout.warn", findings(causes))),
      card("Summary", { id: "job" }, facts([
        ["User", job.user],
        ["Role", job.role],
        ["Each task", needs(job)],
        [job.gang ? "Gang" : "Tasks", progress(job.tasks)],
        ["Priority", job.priority || null],
        ["Agents", job.agents.length > 0 && job.agents.map((name) => [agentLink(name), " "])],
        ["Time limit", job.time_limit_secs != null && duration(job.time_limit_secs)],
        ["Time left", job.time_left_secs != null && duration(job.time_left_secs)],
        ["Submitted", ago(job.submitted_at_ms, now_ms)],
        ["Started", ago(job.started_at_ms, now_ms)],
        ["Ended", ago(job.ended_at_ms, now_ms)],
        ["Exit code", job.exit_code],
        ["GPU time", job.usage.gpu_secs > 0 && duration(job.usage.gpu_secs)],
        ["GPU time idle", job.usage.gpu_idle_secs > 0 && duration(job.usage.gpu_idle_secs)],
        ["Peak memory", job.usage.peak_mem_mib > 0 && `${size(job.usage.peak_mem_mib)} of ${size(job.resources.mem_mib)}`],
        ["CPUs busy", job.ended_at_ms != null && job.usage.cpu_held_secs > 0 && `${Math.round((100 * job.usage.cpu_secs) / job.usage.cpu_held_secs)}% of the time`],
      ])),
      h("div.stack", privatePart.draw(job, now_ms)),
      tasks.count > 0 && tasksCard(tasks),
    ],
  };
}
