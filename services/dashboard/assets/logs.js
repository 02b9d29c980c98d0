// The part of a job's page that is for its user and administrators: command, failures and output.

import { query, reload, request, setting } from "./api.js";
import { h } from "./dom.js";
import { commandLine, counted } from "./format.js";
import { attemptsCard, historyCard, useCard } from "./history.js";
import { card, choice, empty, facts, loginLink, prose } from "./parts.js";

const ATTEMPTS_KEPT = 500;
const CHARACTERS_KEPT = 200_000;
const LINES_KEPT = 2000;
const CHUNK_BYTES = 256 * 1024;
/** In one update. A log that grows faster than this is joined again near its end. */
const CHUNKS_AT_ONCE = 4;
const PAGES_AT_ONCE = 10;

export class PrivatePart {
  constructor(id) {
    this.id = id;
    this.forget();
  }

  forget() {
    Object.assign(this, { spec: null, cursor: null, failures: [], status: null, samples: [], attempts: new Map(), picked: null, tail: null, problem: null });
  }

  async load({ user }) {
    if (user !== this.user) this.forget();
    this.user = user;
    if (!user) return;
    try {
      await this.readAttempts();
      const attempt = this.attempts.get(this.picked);
      const stream = setting("stream") || "stdout";
      if (attempt && (this.tail?.launch !== attempt.launch || this.tail.stream !== stream)) this.tail = new Tail(attempt, stream);
      await Promise.all([this.tail?.read(), attempt && this.readUse(attempt)]);
      this.problem = null;
    } catch (error) {
      if (error.status === 401 || error.status === 403) this.forget();
      this.problem = error;
    }
  }

  async readAttempts() {
    for (let page = 0, more = true; more && page < PAGES_AT_ONCE; page++) {
      const { progress, status, trace_url } = await request(`/api/jobs/${this.id}/private${query({ cursor: this.cursor })}`);
      const { spec, failures } = status;
      Object.assign(this, { spec: spec ?? this.spec, cursor: progress?.cursor, failures, status, traceUrl: trace_url });
      // The examples of failures come last, so that they are among those kept.
      const attempts = [...(progress ?? status).attempts, ...failures.map((it) => it.example)];
      attempts.filter((it) => it.agent && it.launch).forEach((it) => this.attempts.set(it.launch, it));
      more = progress?.more;
    }
    const launches = [...this.attempts.keys()];
    launches.slice(0, -ATTEMPTS_KEPT).filter((it) => it !== this.picked).forEach((it) => this.attempts.delete(it));
    if (!this.attempts.has(this.picked)) this.picked = this.failures[0]?.example.launch ?? launches.at(-1);
  }

  /** The page does without it where the agent is away, or cannot measure. */
  async readUse({ agent, launch }) {
    const without = (error) => (console.debug(error), { samples: [] });
    this.samples = (await request(`/api/use/${agent}/${launch}`).catch(without)).samples;
  }

  draw(job, now) {
    const locked = (...text) => card("Command and output", { id: "locked" }, empty(text));
    const rule = `Only ${job.user} and administrators may see these.`;
    if (!this.user) return locked(rule, " ", loginLink("Log in"));
    if (this.problem?.status === 403) return locked(rule, ` You are logged in as ${this.user}.`);
    if (!this.spec) return locked(this.problem?.message ?? "Loading…");
    const { attempts, history } = this.status;
    return [
      this.commandCard(),
      this.failures.length > 0 && this.failuresCard(),
      this.outputCard(),
      this.samples.length > 1 && useCard(this.samples, job.resources),
      attempts.length > 0 && attemptsCard(attempts, now),
      historyCard(history, this.traceUrl),
    ];
  }

  commandCard() {
    const { command, workdir, image, constraints, output, env, array, retries, resumes, after, after_any, after_failure, on_end } = this.spec;
    const variables = Object.entries(env).map(([name, value]) => `${name}=${value}`);
    return card("Command", { id: "command" },
      h("pre", commandLine(command)),
      facts([["Folder", workdir], ["Image", image], ["Constraints", constraints.join(", ")], ["Output file", output], ["Array", array],
        ["Retries", retries || null], ["Resumes", resumes || null], ["After", after.join(", ")], ["After the end of", after_any.join(", ")],
        ["After the failure of", after_failure.join(", ")], ["At its end", on_end]]),
      variables.length > 0 && h("details", h("summary", counted(variables.length, "environment variable")), h("pre", variables.join("\n"))));
  }

  failuresCard() {
    const failure = ({ count, indexes, example }) => h("div.want",
      h("strong", `${count === 1 ? "Index" : "Indexes"} ${indexes}: `, prose(example.message || example.reason || example.state)),
      example.stderr_tail !== "" && h("pre", example.stderr_tail));
    return card("Failures", { id: "failures" }, this.failures.map(failure));
  }

  outputCard() {
    const option = ({ launch, index, number, agent, state }) =>
      h("option", { key: launch, value: launch, selected: launch === this.picked && "" }, `Index ${index}, attempt ${number}, on ${agent}: ${state}`);
    const onchange = (event) => {
      this.picked = event.target.value;
      reload();
    };
    const tools = this.tail && h("div.tools",
      h("select", { "aria-label": "Attempt", onchange }, [...this.attempts.values()].map(option)),
      choice("Stream", "stream", [["", "stdout"], ["stderr", "stderr"]]));
    return card("Output", { id: "output", tools },
      this.tail?.draw() ?? empty("No task has started yet."),
      this.problem && h("p.callout.warn", prose(this.problem.message)),
      this.tail?.isCut && h("p.foot", prose(`This is only the end. \`tender logs ${this.id}\` prints it all.`)));
  }
}

/** The end of one stream of one attempt. */
class Tail {
  constructor({ agent, launch }, stream) {
    Object.assign(this, { agent, launch, stream, offset: null, text: "", hasEnded: false, isCut: false });
  }

  async read() {
    for (let turn = 0; !this.hasEnded; turn++) {
      if (turn === CHUNKS_AT_ONCE) return void (this.offset = null);
      const { offset, chunk } = await request(`/api/logs/${this.agent}/${this.launch}${query({ stream: this.stream, offset: this.offset })}`);
      if (this.offset === null) Object.assign(this, { text: "", decoder: new TextDecoder(), isCut: offset > 0 });
      const bytes = Uint8Array.from(atob(chunk.data), (letter) => letter.charCodeAt(0));
      const text = this.text + this.decoder.decode(bytes, { stream: !chunk.end });
      const kept = text.slice(-CHARACTERS_KEPT).split("\n").slice(-LINES_KEPT).join("\n");
      this.isCut ||= kept.length < text.length;
      Object.assign(this, { text: kept, offset: offset + bytes.length, hasEnded: chunk.end });
      if (bytes.length < CHUNK_BYTES) return;
    }
  }

  draw() {
    // As a terminal would show it: with no colour codes, and only the last state of a progress bar.
    const lines = this.text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\n");
    const text = lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
    const props = { key: this.launch + this.stream, follow: true, tabindex: 0, "aria-label": this.stream };
    return h("pre.log", props, text || h("span.soft", this.hasEnded ? "It wrote nothing here." : "Nothing yet."));
  }
}
