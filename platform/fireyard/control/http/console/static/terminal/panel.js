// The terminal's place on a sandbox's page.

import { h, patch } from "../dom.js";
import { button, muted, panel } from "../parts.js";
import { Shell } from "./shell.js";
import { openTerminal } from "./xterm-view.js";

const KEYS = "Ctrl+Shift+C copies. Shift+Tab leaves the terminal.";
const ASLEEP = "The sandbox is asleep. Typing wakes the sandbox.";

/** `offer({refusal, note})` says why no shell can be opened, or what opening one will do. */
export function terminalPanel(sandboxId, leaving) {
  const tools = h("span", { class: "actions" });
  const body = h("div");
  let terms = { refusal: "Loading…" };
  let shell = null;
  let view = null;
  let news = "";

  function draw() {
    const hint = shell ? (terms.isAsleep ? ASLEEP : KEYS) : (terms.refusal ?? terms.note);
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

  async function run(opened) {
    view ??= await openTerminal(body, {
      leaving,
      onInput: (text) => shell?.write(text),
      onResize: (size) => shell?.resize(size),
    });
    view.begin();
    return opened.run(sandboxId, view.size(), view.write).finally(view.end);
  }

  async function open() {
    shell = new Shell(tell);
    tell("Starting…");
    const ending = await run(shell).then(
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
