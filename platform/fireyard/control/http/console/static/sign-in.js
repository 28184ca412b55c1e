import { call, keepKey } from "./api.js";
import { h, patch } from "./dom.js";
import { code, muted, notice } from "./parts.js";

const KEY = /^[!-~]{1,128}$/;

export function signInPage(reason, enter) {
  const failure = h("div", null, reason && notice("bad", "Signed out.", reason));
  const input = h("input", {
    type: "password", required: true, autocomplete: "off", placeholder: "e2b_…",
  });

  async function onsubmit(event) {
    event.preventDefault();
    const key = input.value.trim();
    try {
      if (!KEY.test(key)) throw new Error("A key is e2b_ and 40 hexadecimal digits.");
      const identity = await call("GET", "/identity", { key });
      keepKey(key);
      enter(identity);
    } catch (error) {
      patch(failure, notice("bad", "Cannot sign in.", error.message));
    }
  }

  return h("main", { class: "sign-in" },
    h("form", { class: "panel", onsubmit },
      h("h1", { class: "brand" }, h("img", { src: "/console/icon.svg", alt: "" }), "Fireyard"),
      h("label", null, "API key", input),
      failure,
      h("button", { class: "primary" }, "Sign in"),
      muted("The key stays in this tab. For a platform on this machine, ",
        code("fireyard env"), " prints it.")));
}
