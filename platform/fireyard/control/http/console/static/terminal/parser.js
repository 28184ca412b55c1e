// Splitting a terminal's output into characters, controls and escape sequences.
// The guest is hostile: nothing here grows with its output.

const SEQUENCE_CHARACTERS = 128;
const [BELL, CANCEL, SUBSTITUTE, ESCAPE] = ["\x07", "\x18", "\x1a", "\x1b"];
const STRING_OPENERS = "]PX^_";

/** Calls the handler's `print(character)`, `control(character)`, `escape(name)`, `csi(name, args)`. */
export class Parser {
  #handler;
  #state = this.#text;
  #collected = "";

  constructor(handler) {
    this.#handler = handler;
  }

  feed(text) {
    for (const character of text) {
      if (character === ESCAPE) this.#enter(this.#escape);
      else if (character === CANCEL || character === SUBSTITUTE) this.#enter(this.#text);
      else if (this.#state === this.#string) this.#string(character);
      else if (character < " ") this.#handler.control(character);
      else if (character < "\x7f" || character > "\x9f") this.#state(character);
    }
  }

  #enter(state) {
    this.#state = state;
    this.#collected = "";
  }

  #collect(character) {
    if (this.#collected.length < SEQUENCE_CHARACTERS) this.#collected += character;
  }

  #text(character) {
    this.#handler.print(character);
  }

  #escape(character) {
    if (character < "0") return this.#collect(character);
    const name = this.#collected + character;
    if (name === "[") return this.#enter(this.#sequence);
    if (name.length === 1 && STRING_OPENERS.includes(name)) return this.#enter(this.#string);
    this.#enter(this.#text);
    this.#handler.escape(name);
  }

  #sequence(character) {
    if (character < "@") return this.#collect(character);
    const match = /^([<=>?]?)([\d;:]*)([ -/]*)$/.exec(this.#collected);
    this.#enter(this.#text);
    if (match) this.#handler.csi(match[1] + match[3] + character, match[2].split(";"));
  }

  /** Titles, links, the clipboard and images are not the guest's to set, so these are dropped. */
  #string(character) {
    if (character === BELL) this.#enter(this.#text);
  }
}
