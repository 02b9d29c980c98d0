// Picks the page for the address, keeps it up to date, and says when it is not.

import { agent } from "./agent.js";
import { reload, request } from "./api.js";
import { h, patch } from "./dom.js";
import { capitalised, duration } from "./format.js";
import { framework, frameworks } from "./frameworks.js";
import { job, jobs } from "./jobs.js";
import { login } from "./login.js";
import { overview } from "./overview.js";
import { empty, loginLink, prose } from "./parts.js";
import { usage } from "./usage.js";

const UPDATE_MS = 1500;
/** What is older than this is not called live. */
const LIVE_MS = 10_000;
const SECTIONS = [["", "Overview"], ["jobs", "Jobs"], ["frameworks", "Frameworks"], ["usage", "Usage"]];

const [section, name] = location.pathname.split("/").slice(1);
const page = { "": overview, agents: agent, jobs: name ? job : jobs, frameworks: name ? framework : frameworks, usage, login }[section](name);

let session = {};
let data = null;
/** When `data` was true, by this browser's clock. */
let trueAt = 0;
let problem = null;
let timer = null;
let isLoading = false;
let isOutdated = false;

async function load() {
  clearTimeout(timer);
  isOutdated = isLoading;
  if (isLoading || document.hidden) return;
  isLoading = true;
  try {
    session = await request("/api/session");
    data = await page.load(session);
    trueAt = Date.now() - data.age_ms;
    problem = data.problem && { message: data.problem };
  } catch (error) {
    problem = error;
    if (error.status === 401) location.assign(`/login?next=${encodeURIComponent(location.pathname)}`);
    if (isFinal(error)) data = null;
  }
  isLoading = false;
  if (section !== "login") timer = setTimeout(load, isOutdated ? 0 : UPDATE_MS);
  draw();
}

/** The cluster has answered, and the answer is no. */
const isFinal = (error) => [400, 401, 404].includes(error?.status);

/** The first reading of a large cluster takes some seconds, which is no outage. */
const isFailing = () => Boolean(problem) && !isFinal(problem) && (data !== null || performance.now() > LIVE_MS);

function draw() {
  drawFrame();
  const instead = isFinal(problem) ? h("h1.missing", prose(capitalised(problem.message))) : !isFailing() && empty("Loading…");
  patch(document.getElementById("page"), data ? page.draw(data) : instead);
}

function drawFrame() {
  const isCutOff = isFailing();
  const age = Date.now() - trueAt;
  const isLive = !isCutOff && age < LIVE_MS;
  const link = ([path, text]) => h("a", { href: `/${path}`, "aria-current": path === section && "page" }, text);
  const logOut = () => request("/api/session", { method: "DELETE" }).finally(reload);
  patch(document.getElementById("top"), [
    h("a.brand", { href: "/" }, h("img", { src: "/assets/icon.svg", alt: "" }), "Tender"),
    h("nav", SECTIONS.map(link)),
    section !== "login" && h("div.status",
      data && h("span.freshness", { class: isLive && "live" }, isLive ? "Live" : `${duration(age / 1000)} old`),
      session.user ? [h("span", session.user), h("button", { onclick: logOut }, "Log out")] : loginLink("Log in")),
  ]);
  patch(document.getElementById("banner"), isCutOff && h("p.callout.bad",
    h("strong", "The cluster cannot be reached. "),
    // A screen reader would read the alert again at every tick.
    data && h("span", { "aria-hidden": "true" }, `This page is ${duration(age / 1000)} old. `),
    prose(capitalised(problem.message))));
  document.body.classList.toggle("stale", isCutOff);
}

document.title = `${page.title} · Tender`;
addEventListener("reload", load);
addEventListener("redraw", draw);
document.addEventListener("visibilitychange", load);
setInterval(drawFrame, 1000);
draw();
load();
