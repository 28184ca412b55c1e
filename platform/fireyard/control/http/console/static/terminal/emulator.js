// What xterm's controls and sequences do to a screen. Those not listed here are ignored.

import { Parser } from "./parser.js";
import { restyled } from "./pen.js";
import { Screen } from "./screen.js";

const TAB_CELLS = 8;
const LINE_DRAWING = new Map([..."`afgjklmnqtuvwx~"].map((key, n) => [key, "◆▒°±┘┐┌└┼─├┤┴┬│·"[n]]));

export class Emulator {
  hasApplicationKeys = false;
  bracketsPastes = false;
  #parser = new Parser(this);
  #drawsLines = false;
  #last = " ";
  #reply;

  /** `reply(text)` sends the answer to a program's question. */
  constructor(cols, rows, reply) {
    this.screen = new Screen(cols, rows);
    this.#reply = reply;
  }

  write(text) {
    this.#parser.feed(text);
  }

  print(character) {
    this.#last = (this.#drawsLines && LINE_DRAWING.get(character)) || character;
    this.screen.put(this.#last);
  }

  control(character) {
    const { screen } = this;
    const { x, y } = screen;
    switch (character) {
      case "\b": return screen.moveTo(x - 1, y);
      case "\t": return screen.moveTo(x + TAB_CELLS - (x % TAB_CELLS), y);
      case "\r": return screen.moveTo(0, y);
      case "\n": case "\v": case "\f": return screen.lineFeed();
    }
  }

  escape(name) {
    const { screen } = this;
    switch (name) {
      case "7": return screen.save();
      case "8": return screen.restore();
      case "D": return screen.lineFeed();
      case "M": return screen.reverseLineFeed();
      case "E":
        screen.moveTo(0, screen.y);
        return screen.lineFeed();
      case "(0": case "(B":
        this.#drawsLines = name === "(0";
        return;
      case "c":
        this.#drawsLines = this.hasApplicationKeys = this.bracketsPastes = false;
        return screen.reset();
    }
  }

  csi(name, args) {
    const { screen } = this;
    const { x, y, cols, rows } = screen;
    const [first, second] = [args[0], args[1]].map((arg) => parseInt(arg) || 0);
    const count = first || 1;
    switch (name) {
      case "A": return screen.moveTo(x, y - count);
      case "B": case "e": return screen.moveTo(x, y + count);
      case "C": case "a": return screen.moveTo(x + count, y);
      case "D": return screen.moveTo(x - count, y);
      case "E": return screen.moveTo(0, y + count);
      case "F": return screen.moveTo(0, y - count);
      case "G": case "`": return screen.moveTo(count - 1, y);
      case "d": return screen.moveTo(x, count - 1);
      case "H": case "f": return screen.moveTo((second || 1) - 1, count - 1);
      case "Z": return screen.moveTo((Math.ceil(x / TAB_CELLS) - count) * TAB_CELLS, y);
      case "J": return this.#eraseDisplay(first);
      case "K": return screen.eraseCells(first === 0 ? x : 0, first === 1 ? x + 1 : cols);
      case "X": return screen.eraseCells(x, x + count);
      case "@": return screen.insertCells(count);
      case "P": return screen.deleteCells(count);
      case "L": return screen.insertLines(count, y);
      case "M": return screen.deleteLines(count, y);
      case "S": return screen.scrollUp(count);
      case "T": return screen.insertLines(count, screen.top);
      case "r": return screen.setRegion(count - 1, (second || rows) - 1);
      case "s": return screen.save();
      case "u": return screen.restore();
      case "c": return this.#reply("\x1b[?1;2c");
      case "n": return first === 6 && this.#reply(`\x1b[${y + 1};${x + 1}R`);
      case "b":
        for (let done = 0; done < Math.min(count, cols); done++) screen.put(this.#last);
        return;
      case "m":
        screen.pen = restyled(screen.pen, args);
        return;
      case "h": case "l": case "?h": case "?l":
        for (const mode of args) this.#setMode(name.slice(0, -1) + mode, name.endsWith("h"));
    }
  }

  #eraseDisplay(part) {
    const { screen } = this;
    if (part === 2) screen.eraseLines(0, screen.rows);
    if (part > 1) return;
    this.csi("K", [part]);
    if (part === 0) screen.eraseLines(screen.y + 1, screen.rows);
    else screen.eraseLines(0, screen.y);
  }

  #setMode(mode, isOn) {
    if (mode === "4") this.screen.inserts = isOn;
    else if (mode === "?1") this.hasApplicationKeys = isOn;
    else if (mode === "?7") this.screen.wraps = isOn;
    else if (mode === "?25") this.screen.showsCursor = isOn;
    else if (mode === "?2004") this.bracketsPastes = isOn;
    else if (["?47", "?1047", "?1049"].includes(mode)) this.screen.useAlternate(isOn);
  }
}
