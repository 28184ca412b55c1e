// The terminal's place on a sandbox's page.

import { h, patch } from "../dom.js";
import { button, muted, panel } from "../parts.js";
import { Shell } from "./shell.js";
import { TerminalView } from "./view.js";

/** `offer({refusal, note})` says why no shell can be opened, or what opening one will do. */
export function terminalPanel(sandboxId, leaving) {
  const tools = h("span", { class: "actions" });
  const body = h("div");
  let terms = { refusal: "Loading…" };
  let shell = null;
  let news = "";

  function draw() {
    const hint = shell ? "Shift+Tab leaves the terminal." : (terms.refusal ?? terms.note);
    patch(tools,
      h("span", { role: "status" }, muted([news, hint].filter(Boolean).join(" "))),
      shell
        ? button("Hang up", () => shell.hangUp(), { "data-key": "toggle" })
        : !terms.refusal && button("Open a shell", open, { "data-key": "toggle" }));
  }

  function tell(text) {
    news = text;
    draw();
  }

  async function open() {
    const opened = (shell = new Shell(tell));
    const view = new TerminalView({
      onInput: (text) => opened.write(text),
      onResize: (size) => opened.resize(size),
    });
    body.replaceChildren(view.element);
    view.fit();
    view.focus();
    tell("Starting…");
    const ending = await opened.run(sandboxId, view.size, (text) => view.write(text)).then(
      (exit) => `The shell ended with code ${exit.exit_code}.`,
      (error) => (error.name === "AbortError" ? "Hung up." : error.message),
    );
    shell = null;
    tell(ending);
  }

  leaving.addEventListener("abort", () => shell?.hangUp());
  addEventListener("pagehide", () => shell?.hangUp(), { signal: leaving });
  draw();
  return {
    element: panel("Terminal", tools, body),
    offer(latest) {
      terms = latest;
      draw();
    },
  };
}
