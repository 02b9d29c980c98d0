// Requests to the server that this page came from.

const PATIENCE_MS = 10_000;

/** Throws an Error whose `status` is HTTP's, or 0 if there was no answer. */
export async function request(path, options = {}) {
  let status = 0;
  let message = "the server of this page is not answering: check that it is running";
  try {
    const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options });
    if (response.ok) return await response.json();
    const isJson = response.headers.get("content-type") === "application/json";
    message = isJson ? (await response.json()).error : await response.text();
    status = response.status;
  } catch (cause) {
    console.debug(cause);
  }
  throw Object.assign(new Error(message), { status });
}

/** Parameters that are null or empty are left out. */
export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** A page's settings live in its address, so that a link shows the same. */
export function setting(name) {
  return new URLSearchParams(location.search).get(name) ?? "";
}

export function setSetting(name, value) {
  const settings = Object.fromEntries(new URLSearchParams(location.search));
  history.replaceState(null, "", location.pathname + query({ ...settings, [name]: value }));
  reload();
}

export const reload = () => dispatchEvent(new Event("reload"));
export const redraw = () => dispatchEvent(new Event("redraw"));
