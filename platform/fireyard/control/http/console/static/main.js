// Signing in, and choosing the page. No address performs an action: anyone can send a link.

import { forgetKey, get, hasKey, login } from "./api.js";
import { h } from "./dom.js";
import { loadPage } from "./fleet/load.js";
import { hostPage } from "./host.js";
import { hostsPage } from "./hosts.js";
import { button, empty, muted, notice } from "./parts.js";
import { poolsPage } from "./pools.js";
import { approvalsPage } from "./project/approvals.js";
import { buildPage } from "./project/build.js";
import { credentialsPage } from "./project/credentials.js";
import { keysPage } from "./project/keys.js";
import { templatesPage } from "./project/templates.js";
import { usagePage } from "./project/usage.js";
import { volumesPage } from "./project/volumes.js";
import { sandboxPage } from "./sandbox.js";
import { sandboxesPage } from "./sandboxes.js";
import { signInPage } from "./sign-in.js";
import { followChanges } from "./widgets/changes.js";

const SECTIONS = [
  { name: "hosts", title: "Hosts", list: hostsPage, one: hostPage, isForOperators: true },
  { name: "load", title: "Load", list: loadPage, isForOperators: true },
  { name: "pools", title: "Pools", list: poolsPage, isForOperators: true },
  { name: "sandboxes", title: "Sandboxes", list: sandboxesPage, one: sandboxPage },
  { name: "approvals", title: "Approvals", list: approvalsPage },
  { name: "templates", title: "Templates", list: templatesPage },
  { name: "builds", title: "Builds", one: buildPage },
  { name: "volumes", title: "Volumes", list: volumesPage },
  { name: "credentials", title: "Credentials", list: credentialsPage },
  { name: "keys", title: "Keys", list: keysPage, isForAdmins: true },
  { name: "usage", title: "Usage", list: usagePage },
];
const ADDRESS = /^#\/([a-z]+)(?:\/([a-z0-9][\w.-]{0,127}))?(?:\?(.*))?$/i;

let identity = null;
let visit = new AbortController();
let session = new AbortController();

function leavePage() {
  visit.abort();
  visit = new AbortController();
}

function signOut(reason) {
  leavePage();
  session.abort();
  forgetKey();
  identity = null;
  document.title = "Sign in · Fireyard";
  document.body.replaceChildren(signInPage(reason, enter));
  document.querySelector("input").focus();
}

function enter(found) {
  identity = found;
  session.abort();
  session = new AbortController();
  followChanges(session.signal);
  showPage();
}

function showPage() {
  if (!identity) return;
  leavePage();
  const open = SECTIONS.filter((section) => identity.is_operator || !section.isForOperators)
    .filter((section) => identity.role === "admin" || !section.isForAdmins);
  const [, name, item, search] = ADDRESS.exec(location.hash || `#/${open[0].name}`) ?? [];
  const section = SECTIONS.find((candidate) => candidate.name === name);
  const page = item ? section?.one : section?.list;
  const main = h("main", { tabindex: -1 });
  document.title = `${item ?? section?.title ?? "No such page"} · Fireyard`;
  document.body.replaceChildren(topBar(open, section), main);
  if (!page) {
    main.append(empty("There is no such page.", "Choose one above."));
  } else if (!open.includes(section) && section.isForAdmins) {
    main.append(empty("This page is for admins.", "Sign in with an admin key."));
  } else if (!open.includes(section)) {
    main.append(empty("This page is for operators.",
      "It needs an admin key of the organisation that operates the platform."));
  } else {
    const query = new URLSearchParams(search);
    main.append(...page({ identity, item, query, leaving: visit.signal }));
  }
  main.focus();
}

function topBar(sections, current) {
  const link = (section) =>
    h("a", { href: `#/${section.name}`, "aria-current": section === current && "page" },
      section.title);
  const role = identity.is_operator ? "operator" : identity.role;
  return h("header", { class: "top" },
    h("span", { class: "brand" }, h("img", { src: "/console/icon.svg", alt: "" }), "Fireyard"),
    h("nav", { "aria-label": "Sections" }, sections.filter(({ list }) => list).map(link)),
    muted(`${identity.organisation} / ${identity.project} · ${role} · key …${identity.hint}`),
    button("Sign out", () => signOut()));
}

async function start() {
  if (!hasKey()) return signOut();
  try {
    enter(await get("/identity"));
  } catch (error) {
    if (!hasKey()) return; // It was refused, and the form is already showing.
    document.body.replaceChildren(h("main", { class: "sign-in" },
      h("div", { class: "panel" },
        notice("bad", "Cannot start.", error.message),
        button("Try again", start, { class: "primary" }),
        button("Sign out", () => signOut()))));
  }
}

login.addEventListener("refused", (event) => signOut(event.detail));
addEventListener("hashchange", showPage);
start();
