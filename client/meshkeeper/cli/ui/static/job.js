// One job. A section is a function of the job that returns a card, or nothing if it has no news.

import { h } from "./dom.js";
import { goodputCard } from "./goodput.js";
import { meshCard, pickedCard } from "./mesh.js";
import { badge, card, facts, mark, rankLink, ranksOrLink, stack, stackWithChild, table } from "./parts.js";
import { countRanks, formatRanks, nameRanks } from "./ranks.js";
import { EVENTS, HEALTH, LINK_STATES, NODE_STATES, healthOf, lastActive, lookOf } from "./states.js";
import { ago, capitalized, clock, counted, number } from "./words.js";

const LEFT = [meshCard, goodputCard, nodes, checkpoints, spares, groups, links];
const RIGHT = [pickedCard, culprits, sharedStacks, notes, chain, requests, timeline];

const HEADLINES = {
  joining: "Its ranks are joining.",
  recovering: "Its ranks are recovering.",
  degraded: "Some of its workers are gone.",
  idle: "It isn't running.",
};

export function jobView(job) {
  const { summary } = job;
  const health = healthOf({ ...summary, verdict: job.diagnosis.verdict });
  const look = lookOf(HEALTH, health);
  const column = (sections) => h("div.column", null, sections.map((section) => section(job)));
  return h("div", { "data-key": `job ${summary.name}` },
    h("div.title", null,
      h("h1", null, summary.name),
      badge(look, health),
      facts([
        ["Ranks connected", summary.world_size > 0
          && `${number(summary.workers_connected)} / ${number(summary.world_size)}`],
        ["Shrunk from", summary.launch_size > summary.world_size && number(summary.launch_size)],
        ["Spares", summary.spares || null],
        ["Nodes", summary.nodes > 0 && number(summary.nodes)],
        ["Spare nodes", summary.spare_nodes > 0 && number(summary.spare_nodes)],
        ["Restarts", summary.restarts > 0 && number(summary.restarts)],
        ["Generation", summary.generation || null],
        ["Live groups", number(summary.groups_live)],
        ["Active", ago(lastActive(summary))],
      ])),
    headline(job, health, look),
    h("div.columns", null, column(LEFT), column(RIGHT)));
}

function headline({ diagnosis }, health, look) {
  const tellsIt = diagnosis.verdict === health || diagnosis.ended_at > 0 || !Object.hasOwn(HEADLINES, health);
  return h(`p.headline.${look.tone}`, { id: "headline" }, tellsIt ? diagnosis.headline : HEADLINES[health]);
}

function culprits({ diagnosis }) {
  if (!diagnosis.culprits.length) return null;
  const all = diagnosis.culprit_ranks;
  const isCut = countRanks(all) > diagnosis.culprits.length;
  return card("culprits", countRanks(all) > 1 ? "Culprits" : "Culprit",
    isCut && h("span.muted", null, `The first of ${nameRanks(all)}`),
    diagnosis.culprits.map((culprit) => h("article", { "data-key": `${culprit.job} ${culprit.rank}` },
      h("h3", null,
        culprit.job // It is awaited across a link.
          ? `Rank ${culprit.rank} of ${culprit.job}`
          : rankLink(culprit.rank, `Rank ${culprit.rank}`),
        culprit.host && h("span.muted", null, `${culprit.host}, pid ${culprit.pid}`)),
      h("p", null, capitalized(culprit.reason)),
      stackWithChild(culprit))));
}

function sharedStacks({ diagnosis: { stacks } }) {
  return stacks.length > 0 && card("stacks", "Where the ranks are", null,
    stacks.map((shared) => h("article", null,
      h("h3", null, ranksOrLink(shared.ranks)),
      stackWithChild(shared))));
}

function notes({ diagnosis: { notes } }) {
  return notes.length > 0 && card("notes", "What else is known", null,
    notes.map((text) => h("pre", null, text)));
}

function chain({ diagnosis }) {
  if (!diagnosis.chain.length) return null;
  return card("chain", "Chain of waits", null,
    h("ol.steps", null, diagnosis.chain.map((step, at) => h("li", null,
      mark({ tone: "warn", mark: at + 1 }),
      h("div", null,
        step.waiting.length > 0 && h("h3", null,
          ranksOrLink(step.waiting), step.awaited.length > 0 && [" → ", ranksOrLink(step.awaited)]),
        h("p", null, capitalized(step.text)))))));
}

function requests({ waits, recovery }) {
  const paragraphs = [recovery, ...waits].filter(Boolean);
  return paragraphs.length > 0 && card("requests", "Waiting at the coordinator", null,
    paragraphs.map((text) => h("pre", null, text)));
}

function nodes({ nodes: { rows, count } }) {
  return count > 0 && card("nodes", "Nodes", null,
    table(["Host", "Node rank", "Workers", "State"], rows.map(({ host, node_rank, workers, state }) =>
      h("tr", null,
        h("th", { scope: "row" }, host),
        h("td", null, String(node_rank ?? "–")),
        h("td", null, number(workers)),
        h("td", null, badge(lookOf(NODE_STATES, state), state))))),
    count > rows.length && h("p.empty", null, `${counted(count - rows.length, "more node")}.`));
}

function checkpoints({ checkpoints: { in_memory, stored, problem } }) {
  const row = (place, { path, saved_at }) =>
    h("tr", null, h("th", { scope: "row" }, place), h("td", null, path || "none yet"), h("td", null, ago(saved_at)));
  return Boolean(in_memory.path || stored.path || problem) && card("checkpoints", "Newest checkpoints", null,
    table(["Where", "Path", "Saved"], [row("In memory", in_memory), row("At storage", stored)]),
    problem !== "" && h("pre", null, `The job ${problem}`));
}

function spares({ spares, summary }) {
  const hidden = summary.spares - spares.length;
  return spares.length > 0 && card("spares", "Spares", null,
    table(["Host", "Pid"], spares.map(({ host, pid }) =>
      h("tr", null, h("td", null, host), h("td", null, pid)))),
    hidden > 0 && h("p.empty", null, `${counted(hidden, "more spare")}.`));
}

function groups({ groups: { rows, left_out } }) {
  return rows.length > 0 && card("groups", "Groups", null,
    table(["Dim", "Groups", "Live", "Connected", "Size", "Backend", "First group"],
      rows.map(({ first: { dims, identity, tag, site }, count, live, connected }) =>
        h("tr", { "data-key": tag },
          h("th", { scope: "row" }, dims.join(", ") || site || "–"),
          [count, live, connected, countRanks(identity.ranks)].map((n) => h("td", null, number(n))),
          h("td", { title: identity.options },
            identity.backend, identity.lane && `, lane ${identity.lane}`),
          h("td", null, formatRanks(identity.ranks))))),
    left_out > 0 && h("p.empty", null, `${counted(left_out, "more group")}. Pick a rank to see its own.`));
}

function links({ links }) {
  const side = ({ job, ranks }) => `${job}: ${ranks.length > 0 ? formatRanks(ranks) : "all"}`;
  return links.length > 0 && card("links", "Links to other jobs", null,
    table(["Link", "Members", "State", "Instances", "Backend"],
      links.map(({ definition: { name, sides, backend }, state, instances, tag, waiting }) =>
        h("tr", { "data-key": tag },
          h("th", { scope: "row", title: tag }, name),
          h("td", null, sides.map(side).join(", ")),
          h("td", null, badge(lookOf(LINK_STATES, state), state)),
          h("td", null, number(instances)),
          h("td", null, backend)))),
    links.map(({ waiting }) => waiting && h("pre", null, waiting)));
}

function timeline(job) {
  return card("timeline", "Timeline", h("span.muted", null, "Newest first"),
    job.timeline.length
      ? h("ol.steps", null, job.timeline.toReversed().map(event))
      : h("p.empty", null, "Nothing has happened yet."));
}

function event({ at, kind, ranks, text, count, last_at, ...where }) {
  const iso = new Date(at * 1000).toISOString();
  return h("li", { "data-key": `${at} ${kind}` },
    mark(lookOf(EVENTS, kind)),
    h("div", null,
      h("h3", null,
        kind,
        ranks.length > 0 && h("span.muted", null, ranksOrLink(ranks)),
        count > 1 && h("span.muted", null, `${number(count)} times, last at ${clock(last_at)}`),
        h("time", { datetime: iso, title: iso }, clock(at))),
      h("p", null, capitalized(text)),
      where.stack.length > 0 && h("details", null, h("summary", null, "Stack"), stack(where))));
}
