// The list of jobs, worst first.

import { h } from "./dom.js";
import { badge, filterInput, table } from "./parts.js";
import { nameRanks } from "./ranks.js";
import { link, linkWith, route } from "./route.js";
import { HEALTH, healthOf, lastActive, lookOf } from "./states.js";
import { ago, counted, duration, number } from "./words.js";

const MOST_ROWS = 300;

export function jobsView({ jobs }) {
  const order = Object.keys(HEALTH);
  const sorted = jobs
    .map((job) => ({ ...job, health: healthOf(job) }))
    .sort((a, b) => order.indexOf(a.health) - order.indexOf(b.health));
  const { filter = "", health: chosen } = route();
  const wanted = filter.trim().toLowerCase();
  const found = sorted
    .filter((job) => !chosen || job.health === chosen)
    .filter((job) => job.name.toLowerCase().includes(wanted) || job.health === wanted);
  const hidden = found.length - MOST_ROWS;
  return h("div", { "data-key": "jobs" },
    h("div.title", null,
      h("h1", null, "Jobs"),
      filterInput(filter, "Filter by name or health")),
    h("nav.tiles", { "aria-label": "Jobs by health" },
      [...Map.groupBy(sorted, (job) => job.health)].map(([health, { length }]) =>
        h("a", {
          "data-key": health, "aria-current": health === chosen,
          href: linkWith({ health: health === chosen ? null : health }),
        }, h("b", null, number(length)), badge(lookOf(HEALTH, health), health)))),
    h("section.card", { id: "jobs", "aria-label": "Jobs" },
      found.length > 0
        ? table(
          ["Job", "Health", "Culprit", "Ranks", "Generation", "Live groups", "Active"],
          found.slice(0, MOST_ROWS).map(row))
        : h("p.empty", null, jobs.length ? "No job matches." : "This coordinator has no jobs yet."),
      hidden > 0 && h("p.empty", null, `${counted(hidden, "more job")}. Filter to find one.`)));
}

function row(job) {
  const lasted = job.verdict_seconds > 0 && job.state !== "idle" && `for ${duration(job.verdict_seconds)}`;
  const waiting = job.requests_waiting > 0 && `${number(job.requests_waiting)} waiting`;
  return h("tr", { "data-key": job.name },
    h("th", { scope: "row" }, h("a", { href: link({ job: job.name }) }, job.name)),
    h("td", null, badge(lookOf(HEALTH, job.health), job.health),
      h("span.muted", null, [lasted, waiting].filter(Boolean).join(", "))),
    h("td", null, culprit(job)),
    h("td", null,
      job.world_size ? `${number(job.workers_connected)} / ${number(job.world_size)}` : "–",
      h("span.muted", null,
        job.launch_size > job.world_size && `, shrunk from ${number(job.launch_size)}`,
        job.spares > 0 && `, ${counted(job.spares, "spare")}`,
        job.nodes > 0 && `, ${counted(job.nodes, "node")}`,
        job.spare_nodes > 0 && ` and ${number(job.spare_nodes)} spare`,
        job.restarts > 0 && `, ${counted(job.restarts, "restart")}`)),
    h("td", null, job.generation || "–"),
    h("td", null, number(job.groups_live)),
    h("td", null, ago(lastActive(job))));
}

function culprit({ name, culprit_ranks, culprit: { job, rank, host, user_frame } }) {
  if (job) return `rank ${rank} of ${job}`; // It is awaited across a link.
  if (culprit_ranks.length === 0) return "–";
  const line = user_frame.replace(/^.*\//, "");
  return [
    h("a", { href: link({ job: name, rank }) }, nameRanks(culprit_ranks)),
    h("span.tag", { title: user_frame }, [host, line].filter(Boolean).join(", ")),
  ];
}
