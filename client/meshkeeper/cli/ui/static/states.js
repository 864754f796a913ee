// Every state that the page can show, a row for each. A tone is a set of colours in page.css.
// Colour is never the only sign: each state has a mark, and a hatching for cells too small for it.

import { expand } from "./ranks.js";

/** A job's health, worst first: its verdict, or its state where that says more. */
export const HEALTH = {
  lost: { tone: "bad", mark: "✕" },
  mismatch: { tone: "bad", mark: "≠" },
  stalled: { tone: "bad", mark: "!" },
  quiet: { tone: "warn", mark: "‖" },
  slow: { tone: "warn", mark: "▼" },
  degraded: { tone: "warn", mark: "▲" },
  failed: { tone: "bad", mark: "✕" },
  waiting: { tone: "warn", mark: "⋯" },
  restarting: { tone: "busy", mark: "↻" },
  recovering: { tone: "busy", mark: "↻" },
  joining: { tone: "busy", mark: "+" },
  unknown: { tone: "quiet", mark: "?" },
  healthy: { tone: "good", mark: "✓" },
  idle: { tone: "quiet", mark: "–" },
};

export function healthOf({ state, verdict, failed }) {
  if (failed) return "failed";
  if (!["healthy", "unknown"].includes(verdict)) return verdict;
  return state === "running" ? verdict : state;
}

/** When a job last did anything. One that has stopped is still connected, but does nothing. */
export function lastActive({ active_at, verdict, verdict_seconds }) {
  return active_at - (["healthy", "slow", "unknown"].includes(verdict) ? 0 : verdict_seconds);
}

/** The look of a health or an event. One from a newer coordinator gets a neutral look. */
export function lookOf(table, name) {
  return Object.hasOwn(table, name) ? table[name] : { tone: "quiet", mark: "•" };
}

export const EVENTS = {
  ...HEALTH,
  started: { tone: "busy", mark: "▸" },
  finished: HEALTH.healthy,
  resumed: HEALTH.healthy,
  restored: { tone: "good", mark: "↻" },
  recovered: { tone: "good", mark: "↻" },
  ended: { tone: "bad", mark: "–" },
  evicted: { tone: "gone", mark: "✕" },
  resized: { tone: "busy", mark: "↔" },
  restarted: { tone: "warn", mark: "↻" },
  replaced: { tone: "warn", mark: "↻" },
  seated: { tone: "busy", mark: "+" },
  error: { tone: "warn", mark: "!" },
  linked: { tone: "good", mark: "↔" },
  unlinked: { tone: "warn", mark: "✕" },
};

export const LINK_STATES = {
  live: HEALTH.healthy,
  waiting: HEALTH.joining,
  building: HEALTH.joining,
};

export const HOST_STATES = {
  ok: HEALTH.healthy,
  suspect: { tone: "warn", mark: "!" },
  cordoned: { tone: "gone", mark: "✕" },
};

export const NODE_STATES = {
  cordoned: HOST_STATES.cordoned,
  running: HEALTH.healthy,
  finished: HEALTH.healthy,
  ready: HEALTH.joining,
  checking: HEALTH.joining,
  leaving: HEALTH.degraded,
  disconnected: HEALTH.degraded,
  lost: HEALTH.lost,
};

/**
 * A rank's states. It is in the first whose `ranks(job)` lists it, and else in the first whose
 * `rest(job)` holds. Those that are `ringed` stand out in a mesh of any size.
 */
export const RANK_STATES = [
  { label: "failed first", tone: "bad", mark: "✕", ringed: true,
    ranks: ({ diagnosis }) => (diagnosis.ended_at && !diagnosis.blocked.length ? diagnosis.culprit_ranks : []) },
  { label: "culprit", tone: "bad", mark: "!", ringed: true, ranks: (job) => job.diagnosis.culprit_ranks },
  { label: "joining", tone: "busy", mark: "+", hatch: "|", ranks: workers("joining") },
  { label: "gone", tone: "gone", mark: "✕", ringed: true,
    ranks: (job) => job.diagnosis.absent },
  { label: "parked", tone: "busy", mark: "↻", hatch: "-", ranks: workers("parked") },
  { label: "blocked", tone: "warn", mark: "⋯", hatch: "/", ranks: (job) => job.diagnosis.blocked },
  { label: "waits for a group", tone: "warn", mark: "◇", hatch: "\\", ranks: workers("waiting") },
  { label: "quiet", tone: "warn", mark: "‖", hatch: "|", rest: (job) => job.diagnosis.verdict === "quiet" },
  { label: "running", tone: "good", mark: "", ranks: (job) => (job.diagnosis.verdict === "quiet" ? [] : workers("connected")(job)),
    rest: (job) => job.summary.workers_connected > 0 && !job.worker_states },
  { label: "not running", tone: "quiet", mark: "–", hatch: ".", rest: () => true },
];

function workers(...states) {
  return (job) => states.flatMap((state) => job.worker_states?.[state] ?? []);
}

/** For each rank, its index in RANK_STATES. */
export function rankStates(job) {
  const states = new Uint8Array(job.summary.world_size);
  states.fill(RANK_STATES.findIndex((state) => state.rest?.(job)));
  for (const [index, state] of [...RANK_STATES.entries()].reverse()) {
    for (const rank of expand(state.ranks?.(job) ?? [])) states[rank] = index;
  }
  return states;
}
