// The list of hosts, worst first.

import { h } from "./dom.js";
import { badge, filterInput, table } from "./parts.js";
import { link, route } from "./route.js";
import { HOST_STATES, lookOf } from "./states.js";
import { ago, counted, number, span } from "./words.js";

const MOST_ROWS = 300;

export function hostsView({ hosts }) {
  const { filter = "" } = route();
  const wanted = filter.trim().toLowerCase();
  const found = hosts.filter((host) => host.name.toLowerCase().includes(wanted) || host.state === wanted);
  const hidden = found.length - MOST_ROWS;
  return h("div", { "data-key": "hosts" },
    h("div.title", null, h("h1", null, "Hosts"), filterInput(filter, "Filter by name or state")),
    h("section.card", { id: "hosts", "aria-label": "Hosts" },
      found.length > 0
        ? table(
          ["Host", "State", "Faults", "Lost, over all ranks", "Last fault", "In use by"],
          found.slice(0, MOST_ROWS).map(row))
        : h("p.empty", null, hosts.length ? "No host matches." : "No job has used a host yet."),
      hidden > 0 && h("p.empty", null, `${counted(hidden, "more host")}. Filter to find one.`)));
}

function row({ name, state, faults, faulted_jobs, lost_rank_seconds, latest: [last], running }) {
  const jobLink = (job) => h("a", { href: link({ job }) }, job);
  return h("tr", { "data-key": name },
    h("th", { scope: "row" }, name),
    h("td", null, badge(lookOf(HOST_STATES, state), state)),
    h("td", null, faults ? [number(faults), h("span.muted", null, ` in ${counted(faulted_jobs, "job")}`)] : "–"),
    h("td", null, faults ? span(lost_rank_seconds) : "–"),
    h("td", null, last ? [`${last.kind} in `, jobLink(last.job), h("span.muted", null, `, ${ago(last.at)}`)] : "–"),
    h("td", null, running.length ? running.map((job, at) => [at > 0 && ", ", jobLink(job)]) : "–"));
}
