// What the keyboard and the clipboard send to a terminal.

const PLAIN = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };
const CURSOR = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
const FUNCTION = { F1: "P", F2: "Q", F3: "R", F4: "S" };
const NUMBERED = {
  Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21,
};

/** Null leaves the key to the browser: text, copy and paste, and Shift+Tab, which is the way out. */
export function sequenceFor(event, hasApplicationKeys) {
  const { key, shiftKey, altKey, ctrlKey } = event;
  if (event.metaKey || event.isComposing || event.getModifierState("AltGraph")) return null;
  if (shiftKey && (key === "Tab" || key === "Insert")) return null;
  const modifiers = 1 + shiftKey + 2 * altKey + 4 * ctrlKey;
  const letter = CURSOR[key] ?? FUNCTION[key];
  if (letter && modifiers > 1) return `\x1b[1;${modifiers}${letter}`;
  if (letter) return `\x1b${hasApplicationKeys || key in FUNCTION ? "O" : "["}${letter}`;
  if (key in NUMBERED) return `\x1b[${NUMBERED[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  const prefix = altKey ? "\x1b" : "";
  if (key in PLAIN) return prefix + PLAIN[key];
  if (ctrlKey && /^[ @-_a-z]$/.test(key) && !(shiftKey && /[a-z]/i.test(key))) {
    return prefix + String.fromCharCode(key.charCodeAt(0) & 0x1f);
  }
  return altKey && !ctrlKey && /^[a-z.]$/.test(key) ? prefix + key : null;
}

/** Controls are removed, so that pasted text cannot end its own bracket and run. */
export function pasted(text, isBracketed) {
  const safe = text.replace(/\r?\n/g, "\r").replace(/[^\P{Cc}\r\t]/gu, "");
  return isBracketed ? `\x1b[200~${safe}\x1b[201~` : safe;
}
