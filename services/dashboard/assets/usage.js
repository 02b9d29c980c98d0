// What each user has used in a period.

import { query, request, setting } from "./api.js";
import { number, size } from "./format.js";
import { bar, card, choice, empty, heading, table } from "./parts.js";

const DAY_MS = 86_400_000;
const month = (back) => new Date(new Date().getFullYear(), new Date().getMonth() - back).getTime();
/** Each has its name, and gives its start and its end. */
const PERIODS = {
  day: ["24 hours", () => [Date.now() - DAY_MS]],
  week: ["7 days", () => [Date.now() - 7 * DAY_MS]],
  "": ["This month", () => [month(0)]],
  last: ["Last month", () => [month(1), month(0)]],
  year: ["12 months", () => [Date.now() - 365 * DAY_MS]],
  all: ["Ever", () => []],
};

export const usage = () => ({
  title: "Usage",
  load() {
    const period = Object.hasOwn(PERIODS, setting("period")) ? setting("period") : "";
    const [since_ms, until_ms] = PERIODS[period][1]();
    return request(`/api/usage${query({ since_ms, until_ms })}`);
  },
  draw({ rows }) {
    const main = rows.some((row) => row.usage.gpu_secs > 0) ? "gpu_secs" : "cpu_held_secs";
    const most = Math.max(...rows.map((row) => row.usage[main]));
    const hours = (used, kind) => [used[kind] > 0 && used[kind] < 360 ? "under 0.1" : number(used[kind] / 3600), kind === main && bar([["busy", used[kind]]], most)];
    const row = ({ user, role, jobs, usage: used }) => ({
      key: `${user} ${role}`,
      cells: [user, role, number(jobs), hours(used, "gpu_secs"), hours(used, "gpu_idle_secs"), hours(used, "cpu_held_secs"), hours(used, "cpu_secs"), size(used.peak_mem_mib)],
    });
    const columns = ["User", "Role", "Jobs", "GPU hours held", "GPU hours idle", "CPU hours held", "CPU hours busy", "Peak memory"];
    const sorted = rows.toSorted((a, b) => b.usage[main] - a.usage[main]);
    return [
      heading("Cluster", "Usage"),
      card("By user and role", { id: "usage" },
        choice("Period", "period", Object.entries(PERIODS).map(([value, [name]]) => [value, name])),
        rows.length > 0 ? table(columns, sorted.map(row)) : empty("No job ran in this period.")),
    ];
  },
});
