// The login form.

import { redraw, request, setting } from "./api.js";
import { h } from "./dom.js";
import { prose } from "./parts.js";

export function login() {
  let problem = null;

  async function onsubmit(event) {
    event.preventDefault();
    const body = JSON.stringify(Object.fromEntries(new FormData(event.target)));
    try {
      await request("/api/session", { method: "POST", headers: { "content-type": "application/json" }, body });
      // A link to this page must not be able to send people on to another site.
      location.assign(/^(\/[\w.-]+)+$/.test(setting("next")) ? setting("next") : "/");
    } catch (error) {
      problem = error.message;
      redraw();
    }
  }

  const field = (label, props) => h("label", label, h("input", { required: "", ...props }));
  return {
    title: "Log in",
    load: async () => ({}),
    draw: () => h("form.card.login", { onsubmit },
      h("h1", "Log in"),
      h("p.soft", prose("With your `NATS_USER` and `NATS_PASSWORD`. For `tender dev` they are in the file `env` in its folder.")),
      field("Name", { name: "user", autocomplete: "username", autocapitalize: "none", autofocus: "" }),
      field("Password", { name: "password", type: "password", autocomplete: "current-password" }),
      h("button.primary", "Log in"),
      problem && h("p.callout.bad", { role: "alert" }, prose(problem))),
  };
}
