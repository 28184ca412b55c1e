// A terminal on the page: it draws an emulator's screen, and takes the keyboard.

import { h } from "../dom.js";
import { Emulator } from "./emulator.js";
import { pasted, sequenceFor } from "./keys.js";
import { PLAIN, styleOf } from "./pen.js";
import { SCROLLBACK_LINES } from "./screen.js";

const LEAST = { cols: 20, rows: 4 };
const MOST = { cols: 500, rows: 200 };

export class TerminalView {
  #history = h("div");
  #grid = h("div", { class: "grid" });
  #ruler = h("span", { class: "ruler", "aria-hidden": "true" }, "0".repeat(100));
  #input = h("textarea", {
    "aria-label": "Terminal input", autocapitalize: "off", autocomplete: "off", spellcheck: "false",
  });
  #scroller = h("div", { class: "scroller", tabindex: -1 }, this.#history, this.#grid);
  element = h("div", { class: "terminal" }, this.#scroller, this.#ruler, this.#input);
  #emulator;
  #drawn = [];
  #isDrawDue = false;

  constructor({ onInput, onResize }) {
    this.#emulator = new Emulator(LEAST.cols, LEAST.rows, onInput);
    this.#listen((text) => {
      this.#scroller.scrollTop = this.#scroller.scrollHeight;
      onInput(text);
    });
    new ResizeObserver(() => this.fit() && onResize(this.size)).observe(this.#scroller);
  }

  get size() {
    const { cols, rows } = this.#emulator.screen;
    return { cols, rows };
  }

  focus() {
    this.#input.focus({ preventScroll: true });
  }

  write(text) {
    this.#emulator.write(text);
    this.#drawSoon();
  }

  /** Makes the grid as large as there is room for. True if that changed it. */
  fit() {
    const { width, height } = this.#ruler.getBoundingClientRect();
    if (!width) return false;
    const within = (side, cells) => Math.max(LEAST[side], Math.min(MOST[side], Math.floor(cells)));
    const cols = within("cols", this.#grid.clientWidth / (width / this.#ruler.textContent.length));
    const rows = within("rows", this.#scroller.clientHeight / height);
    if (cols === this.size.cols && rows === this.size.rows) return false;
    this.#emulator.screen.resize(cols, rows);
    this.#drawSoon();
    return true;
  }

  #listen(send) {
    const input = this.#input;
    const sendTyped = (event) => {
      if (event.isComposing || !input.value) return;
      send(input.value);
      input.value = "";
    };
    input.addEventListener("input", sendTyped);
    input.addEventListener("compositionend", sendTyped);
    input.addEventListener("keydown", (event) => {
      const sequence = sequenceFor(event, this.#emulator.hasApplicationKeys);
      if (sequence === null) return;
      event.preventDefault();
      send(sequence);
    });
    input.addEventListener("paste", (event) => {
      event.preventDefault();
      send(pasted(event.clipboardData.getData("text/plain"), this.#emulator.bracketsPastes));
    });
    // While text is selected the keys are the browser's, so that it can be copied.
    this.#scroller.addEventListener("click", () => getSelection().isCollapsed && this.focus());
    this.#scroller.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
      if (key.length === 1 && !ctrlKey && !metaKey) this.focus();
    });
  }

  #drawSoon() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    requestAnimationFrame(() => {
      this.#isDrawDue = false;
      this.#draw();
    });
  }

  #draw() {
    const { screen } = this.#emulator;
    const scroller = this.#scroller;
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    const departed = screen.departed.splice(0).slice(-SCROLLBACK_LINES);
    this.#history.append(...departed.map((line) => lineElement(line, -1)));
    for (let n = this.#history.childElementCount; n > SCROLLBACK_LINES; n--) {
      this.#history.firstChild.remove();
    }
    this.#drawn.splice(screen.rows).forEach(({ element }) => element.remove());
    screen.lines.forEach((line, y) => {
      const cursor = screen.showsCursor && y === screen.y ? screen.x : -1;
      const old = this.#drawn[y];
      if (old?.cursor === cursor && line.every((cell, x) => cell === old.cells[x])) return;
      const element = lineElement(line, cursor);
      if (old) old.element.replaceWith(element);
      else this.#grid.append(element);
      this.#drawn[y] = { element, cursor, cells: [...line] };
    });
    if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }
}

function lineElement(line, cursor) {
  const end = Math.max(cursor, line.findLastIndex(({ text, pen }) => text !== " " || pen !== PLAIN));
  const runs = [];
  line.slice(0, end + 1).forEach(({ text, pen, width }, x) => {
    if (width === 0 && line[x - 1]?.width === 2) return;
    const kind = [x === cursor && "cursor", width === 2 && "wide"].filter(Boolean).join(" ");
    const last = runs.at(-1);
    if (last?.pen === pen && !last.kind && !kind) last.text += text;
    else runs.push({ text, pen, kind });
  });
  return h("div", { class: "line" }, runs.map(({ text, pen, kind }) =>
    h("span", { class: kind || null, style: pen !== PLAIN && styleOf(pen) }, text)));
}
