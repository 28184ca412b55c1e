// A terminal's grid and cursor. A line is an array of cells, and a cell is never changed.

import { PLAIN } from "./pen.js";

export const SCROLLBACK_LINES = 2000;
const CELL_CHARACTERS = 16;
const COMBINING = /[\p{Mn}\p{Me}]/u;
const INVISIBLE = /[\p{Cf}\p{Zl}\p{Zp}]/u;
const WIDE = new RegExp(
  "[\\u1100-\\u115f\\u2e80-\\u303e\\u3041-\\ua4cf\\uac00-\\ud7a3\\uf900-\\ufaff\\ufe30-\\ufe6f" +
    "\\uff01-\\uff60\\uffe0-\\uffe6\\u{20000}-\\u{3fffd}]|(?!\\p{RI})\\p{Emoji_Presentation}",
  "u",
);

const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

export class Screen {
  /** Lines that have scrolled off the top since the view last took them. */
  departed = [];
  #main = null;

  constructor(cols, rows) {
    Object.assign(this, { cols, rows });
    this.reset();
  }

  reset() {
    Object.assign(this, { x: 0, y: 0, top: 0, bottom: this.rows - 1, pen: PLAIN });
    Object.assign(this, { wraps: true, inserts: false, showsCursor: true, isWrapDue: false });
    this.lines = this.#blankLines(this.rows);
    this.#main = null;
    this.save();
  }

  save() {
    this.saved = { x: this.x, y: this.y, pen: this.pen };
  }

  restore() {
    this.pen = this.saved.pen;
    this.moveTo(this.saved.x, this.saved.y);
  }

  moveTo(x, y) {
    this.x = clamp(x, 0, this.cols - 1);
    this.y = clamp(y, 0, this.rows - 1);
    this.isWrapDue = false;
  }

  put(text) {
    const isSimple = text < "\u00ad";
    if (!isSimple && INVISIBLE.test(text)) return;
    if (!isSimple && COMBINING.test(text)) return this.#combine(text);
    const width = !isSimple && WIDE.test(text) ? 2 : 1;
    if (this.wraps && (this.isWrapDue || this.x + width > this.cols)) {
      this.x = 0;
      this.lineFeed();
    }
    if (this.x + width > this.cols) return;
    if (this.inserts) this.insertCells(width);
    const line = this.lines[this.y];
    line[this.x] = { text, pen: this.pen, width };
    if (width === 2) line[this.x + 1] = { text: " ", pen: this.pen, width: 0 };
    const reachesEdge = this.x + width === this.cols;
    this.moveTo(this.x + width, this.y);
    this.isWrapDue = reachesEdge;
  }

  lineFeed() {
    if (this.y === this.bottom) this.scrollUp(1);
    this.moveTo(this.x, this.y === this.bottom ? this.y : this.y + 1);
  }

  reverseLineFeed() {
    if (this.y === this.top) this.insertLines(1, this.top);
    this.moveTo(this.x, this.y === this.top ? this.y : this.y - 1);
  }

  scrollUp(count) {
    const gone = this.deleteLines(count, this.top);
    if (this.top === 0) this.#depart(gone);
  }

  insertLines(count, at) {
    if (at < this.top || at > this.bottom) return;
    count = Math.min(count, this.bottom + 1 - at);
    this.lines.splice(this.bottom + 1 - count, count);
    this.lines.splice(at, 0, ...this.#blankLines(count));
  }

  deleteLines(count, at) {
    if (at < this.top || at > this.bottom) return [];
    const gone = this.lines.splice(at, Math.min(count, this.bottom + 1 - at));
    this.lines.splice(this.bottom + 1 - gone.length, 0, ...this.#blankLines(gone.length));
    return gone;
  }

  insertCells(count) {
    const line = this.lines[this.y];
    line.splice(this.x, 0, ...this.#blanks(Math.min(count, this.cols)));
    line.length = this.cols;
  }

  deleteCells(count) {
    const line = this.lines[this.y];
    line.push(...this.#blanks(line.splice(this.x, count).length));
  }

  eraseCells(from, to) {
    this.lines[this.y].fill(this.#blanks(1)[0], from, to);
  }

  eraseLines(from, to) {
    this.lines.splice(from, to - from, ...this.#blankLines(to - from));
  }

  setRegion(top, bottom) {
    bottom = Math.min(bottom, this.rows - 1);
    if (top >= bottom) return;
    Object.assign(this, { top, bottom });
    this.moveTo(0, 0);
  }

  /** Full-screen programs draw on a second grid, which has no scrollback. */
  useAlternate(isWanted) {
    if (isWanted && !this.#main) {
      this.#main = { lines: this.lines, x: this.x, y: this.y };
      this.lines = this.#blankLines(this.rows);
    } else if (!isWanted && this.#main) {
      Object.assign(this, this.#main);
      this.#main = null;
      this.resize(this.cols, this.rows);
    }
  }

  resize(cols, rows) {
    Object.assign(this, { cols, rows, top: 0, bottom: rows - 1 });
    const gone = this.lines.splice(0, Math.max(0, this.y + 1 - rows));
    this.#depart(gone);
    this.lines = this.#blankLines(rows).map((line, y) =>
      line.map((blank, x) => this.lines[y]?.[x] ?? blank));
    this.moveTo(this.x, this.y - gone.length);
  }

  #combine(mark) {
    const line = this.lines[this.y];
    let x = this.isWrapDue ? this.x : this.x - 1;
    if (line[x]?.width === 0) x -= 1;
    if (line[x]?.text.length < CELL_CHARACTERS) line[x] = { ...line[x], text: line[x].text + mark };
  }

  #depart(lines) {
    if (this.#main) return;
    this.departed.push(...lines);
    if (this.departed.length > 2 * SCROLLBACK_LINES) {
      this.departed = this.departed.slice(-SCROLLBACK_LINES);
    }
  }

  #blanks(count) {
    const pen = this.pen.paper ? { paper: this.pen.paper } : PLAIN;
    return Array(count).fill({ text: " ", pen, width: 1 });
  }

  #blankLines(count) {
    return Array.from({ length: count }, () => this.#blanks(this.cols));
  }
}
