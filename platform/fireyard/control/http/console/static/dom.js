// Building elements. A string only ever becomes a text node or an attribute's value.

const HANDLERS = ["onclick", "onchange", "onsubmit"];

/** A child or an attribute that is null, undefined or false is left out. */
export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (!isPresent(value)) continue;
    if (HANDLERS.includes(name)) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

/** Make `parent` show `children`, changing only what differs, so focus and selection survive. */
export function patch(parent, ...children) {
  reconcile(parent, [...h("div", null, children).childNodes]);
}

function reconcile(parent, wanted) {
  const keys = new Set(wanted.map(keyOf));
  for (const child of [...parent.childNodes]) {
    if (!keys.has(keyOf(child))) child.remove();
  }
  let current = parent.firstChild;
  for (const fresh of wanted) {
    if (current && keyOf(current) === keyOf(fresh)) {
      update(current, fresh);
      current = current.nextSibling;
    } else {
      parent.insertBefore(fresh, current);
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // The policy forbids setting the attribute.
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  reconcile(old, [...fresh.childNodes]);
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
const isPresent = (value) => value !== null && value !== undefined && value !== false;
const present = (children) => children.flat(Infinity).filter((c) => isPresent(c) && c !== "");
