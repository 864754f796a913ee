// The page draws itself anew from the address and the server's latest answers whenever either changes.

import { h, update } from "./dom.js";
import "./grid.js";
import { hostsView } from "./hosts.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { pickedRank, scene, withChoices } from "./mesh.js";
import { Poll, offerKey } from "./poll.js";
import { choose, link, route, takeKey } from "./route.js";
import { healthOf } from "./states.js";
import { clock } from "./words.js";

const PROBLEMS = {
  CoordinatorUnavailableError: "The coordinator is away. Running jobs go on without it.",
  AccessDeniedError: "The coordinator refused the token or certificate.",
  MeshNotFoundError: "There is no such job.",
  InvalidMeshError: "There is no such job.",
  KeyNeeded: "This page needs its key.",
  NoServer: "This page's server doesn't answer.",
};
/** After these, the last answer is still the best that is known. After others it is hidden. */
const OUTAGES = ["CoordinatorUnavailableError", "NoServer"];

const view = document.getElementById("view");
const page = new Poll(render);
const picked = new Poll(render);
let shownPath;
// A view is empty until its data has come, which is too late for the browser to restore its position.
const scrollPositions = new Map();
let scrollOnceLoaded = null;
history.scrollRestoration = "manual";

function navigate() {
  offerKey(takeKey());
  const { job, filter } = route();
  const path = job ? `api/jobs/${encodeURIComponent(job)}` : showsHosts() ? "api/hosts" : "api/jobs";
  const isOtherView = path !== (shownPath ?? "api/jobs");
  if (isOtherView) {
    if (scrollOnceLoaded === null) scrollPositions.set(shownPath, scrollY);
    scrollOnceLoaded = scrollPositions.get(path) ?? 0;
  }
  page.follow(path);
  picked.follow(job && pickedRank() !== null ? `${path}/ranks/${pickedRank()}` : null);
  render();
  if (isOtherView) view.focus({ preventScroll: true });
  shownPath = path;
  const input = view.querySelector("input[name=filter]");
  if (input) input.value = filter ?? "";
}

function showsHosts() {
  return !route().job && route().view === "hosts";
}

function render() {
  const { problem } = page;
  const data = !problem || OUTAGES.includes(problem.kind) ? page.data : null;
  const name = route().job;
  const job = name && data && withChoices(data, picked.data);
  update(document.getElementById("bar"), bar(name, data));
  update(document.getElementById("problem"), problem && notice(problem, data));
  view.classList.toggle("stale", Boolean(problem));
  if (data) update(view, job ? jobView(job) : data.hosts ? hostsView(data) : jobsView(data));
  else update(view, !problem && h("p.empty", null, "Loading…"));
  view.querySelector("rank-grid")?.show(scene(job));
  if (data && scrollOnceLoaded !== null) {
    scrollTo(0, scrollOnceLoaded);
    scrollOnceLoaded = null;
  }
  const health = job && !problem && healthOf(job.summary);
  document.title = [name, showsHosts() && "Hosts", health, "Meshkeeper"].filter(Boolean).join(" · ");
}

function bar(name, data) {
  const [tone, text] = page.problem ? ["bad", "Not updating"] : data ? ["good", "Live"] : ["quiet", ""];
  return [
    h("a.brand", { href: link({}) },
      h("img", { src: "static/icon.svg", alt: "", width: 20, height: 20 }), "Meshkeeper"),
    name && h("nav", { "aria-label": "Breadcrumb" },
      h("a", { href: link({}) }, "Jobs"), h("span", null, name)),
    !name && h("div.tabs", null,
      h("a", { href: link({}), "aria-current": !showsHosts() }, "Jobs"),
      h("a", { href: link({ view: "hosts" }), "aria-current": showsHosts() }, "Hosts")),
    h("span.coordinator", { title: "The coordinator" }, data?.coordinator),
    h(`span.pulse.${tone}`, { id: "pulse" }, text),
  ];
}

function notice({ kind, message }, data) {
  return h("div.headline.bad", null,
    h("b", null, PROBLEMS[kind] ?? "The last update failed."),
    data && ` This is how things stood at ${clock(page.updatedAt)}.`,
    h("pre", null, message));
}

addEventListener("hashchange", ({ isTrusted, oldURL }) => {
  navigate();
  // A link to a rank may be far from that rank's card. The grid's own picks must not move the grid.
  const before = isTrusted && new URLSearchParams(new URL(oldURL).hash.slice(1));
  if (before && before.get("rank") !== route().rank) {
    document.getElementById("rank")?.scrollIntoView({ block: "nearest" });
  }
});
addEventListener("input", ({ target: { name, value } }) => {
  choose(name === "rank" ? { rank: value.trim(), group: null } : { [name]: value });
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") choose({ rank: null, group: null, filter: null, health: null });
  if (event.key === "/" && event.target.localName !== "input") {
    event.preventDefault();
    view.querySelector("input")?.focus();
  }
});
navigate();
