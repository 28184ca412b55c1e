// @ts-check
// The terminal on the screen, which is xterm.js. The build puts xterm.js in /console/vendor.

/** @import { TerminalSize } from "#api" */

import { h } from "../dom.js";

const SCROLLBACK_LINES = 5000;
const THEME = { background: "#101216", foreground: "#d7dbe2" };
// xterm.js sends these when it gains or loses the focus, and any input wakes a sandbox.
const FOCUS_REPORTS = ["\x1b[I", "\x1b[O"];
const HIDE_CURSOR = "\x1b[?25l";
// Leave the alternate screen, stop mouse reports, and reset the other modes. The text stays.
const RESET_MODES = "\x1b[?1047l\x1b[?1000l\x1b[!p";

/** @param {string} name */
const load = (name) => import(`../vendor/${name}/${name}.mjs`);

/**
 * Adds a terminal to `parent`. One terminal serves every shell of a page, and keeps their output.
 * @param {HTMLElement} parent
 * @param {object} options
 * @param {AbortSignal} options.leaving
 * @param {(text: string) => void} options.onInput
 * @param {(size: TerminalSize) => void} options.onResize
 */
export async function openTerminal(parent, { leaving, onInput, onResize }) {
  /**
   * @type {[typeof import("@xterm/xterm"), typeof import("@xterm/addon-fit"),
   *   typeof import("@xterm/addon-unicode-graphemes")]}
   */
  const [{ Terminal }, { FitAddon }, { UnicodeGraphemesAddon }] = await Promise.all([
    load("xterm"), load("addon-fit"), load("addon-unicode-graphemes"),
  ]);
  leaving.throwIfAborted();
  const frame = h("div", { class: "terminal-frame" });
  const terminal = new Terminal({
    allowProposedApi: true, // For the widths of joined characters.
    fontFamily: getComputedStyle(parent).getPropertyValue("--mono"),
    fontSize: 13,
    scrollback: SCROLLBACK_LINES,
    theme: THEME,
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.loadAddon(new UnicodeGraphemesAddon());
  terminal.open(frame.appendChild(h("div")));
  parent.replaceChildren(frame);
  fit.fit();

  terminal.attachCustomKeyEventHandler(isForTheShell);
  terminal.onData((text) => FOCUS_REPORTS.includes(text) || onInput(text));
  terminal.onResize(({ cols, rows }) => onResize({ cols, rows }));
  frame.addEventListener("paste", (/** @type {ClipboardEvent} */ event) => {
    // An escape character could end a bracketed paste early, and the shell would run the rest.
    terminal.paste(event.clipboardData?.getData("text/plain").replaceAll("\x1b", "") ?? "");
    event.preventDefault();
    event.stopPropagation();
  }, { capture: true });
  const observer = new ResizeObserver(() => fit.fit());
  observer.observe(frame);
  leaving.addEventListener("abort", () => {
    observer.disconnect();
    terminal.dispose();
  });

  return {
    /** @returns {TerminalSize} */
    size: () => ({ cols: terminal.cols, rows: terminal.rows }),
    /** @param {string} text */
    write: (text) => terminal.write(text),
    begin() {
      frame.classList.remove("closed");
      terminal.write(RESET_MODES);
      terminal.focus();
    },
    end() {
      frame.classList.add("closed");
      if (!leaving.aborted) terminal.write(`${RESET_MODES}${HIDE_CURSOR}\r\n`);
    },
  };
}

/**
 * The browser gets Shift+Tab, which leaves the terminal, and the keys that copy and paste.
 * @param {KeyboardEvent} event
 */
function isForTheShell(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey && event.shiftKey && key === "c") {
    event.preventDefault();
    document.execCommand("copy"); // navigator.clipboard needs HTTPS.
    return false;
  }
  return !(event.shiftKey && key === "tab") && !(event.ctrlKey && key === "v");
}
