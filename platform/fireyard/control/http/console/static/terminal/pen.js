// How a character looks. A pen is never changed, so that cells can share one.

export const PLAIN = Object.freeze({});

const CHANGES = {
  1: { bold: true }, 2: { dim: true }, 3: { italic: true }, 4: { underline: true },
  7: { inverse: true }, 8: { hidden: true }, 9: { struck: true },
  22: { bold: false, dim: false }, 23: { italic: false }, 24: { underline: false },
  27: { inverse: false }, 28: { hidden: false }, 29: { struck: false },
  39: { ink: null }, 49: { paper: null },
};
for (let index = 0; index < 8; index++) {
  CHANGES[30 + index] = { ink: indexed(index) };
  CHANGES[40 + index] = { paper: indexed(index) };
  CHANGES[90 + index] = { ink: indexed(index + 8) };
  CHANGES[100 + index] = { paper: indexed(index + 8) };
}

/** The pen after a "select graphic rendition" sequence. */
export function restyled(pen, args) {
  const rest = [...args];
  while (rest.length) {
    const [first, ...details] = rest.shift().split(":");
    const code = Number(first);
    if (code === 38 || code === 48) {
      if (details.length === 5) details.splice(1, 1); // The colour space.
      pen = { ...pen, [code === 38 ? "ink" : "paper"]: takeColour(details.length ? details : rest) };
    } else {
      pen = code === 0 ? PLAIN : { ...pen, ...CHANGES[code] };
    }
  }
  return pen;
}

export function styleOf(pen) {
  const [ink, paper] = pen.inverse
    ? [pen.paper ?? "var(--paper)", pen.ink ?? "var(--ink)"]
    : [pen.ink, pen.paper];
  const lines = [pen.underline && "underline", pen.struck && "line-through"];
  return {
    color: pen.hidden ? "transparent" : (ink ?? ""),
    backgroundColor: paper ?? "",
    fontWeight: pen.bold ? "bold" : "",
    fontStyle: pen.italic ? "italic" : "",
    opacity: pen.dim ? "0.65" : "",
    textDecoration: lines.filter(Boolean).join(" "),
  };
}

function takeColour(args) {
  const take = () => Math.min(Number(args.shift()) || 0, 255);
  return take() === 5 ? indexed(take()) : `rgb(${take()} ${take()} ${take()})`;
}

function indexed(index) {
  if (index < 16) return `var(--colour-${index})`;
  const level = (place) => [0, 95, 135, 175, 215, 255][Math.floor((index - 16) / place) % 6];
  const channels = index < 232 ? [36, 6, 1].map(level) : Array(3).fill(8 + 10 * (index - 232));
  return `rgb(${channels.join(" ")})`;
}
