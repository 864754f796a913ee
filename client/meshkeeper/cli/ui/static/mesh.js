// The cards for a job's mesh and for the rank that is picked in it.

import { h } from "./dom.js";
import { coordinates } from "./layout.js";
import { badge, card, facts, mark, table } from "./parts.js";
import { countRanks, expand, formatRanks } from "./ranks.js";
import { linkWith, route } from "./route.js";
import { RANK_STATES, rankStates } from "./states.js";
import { number } from "./words.js";

const WORLD = "*"; // No mesh can have this name.

/** The job, with what the reader has chosen in it. `details` are the picked rank's, once known. */
export function withChoices(job, details) {
  const size = job.summary.world_size;
  const world = { name: WORLD, dims: [{ name: "rank", size }], ranks: [[0, [size], [1]]] };
  const drawable = [...job.meshes.filter((mesh) => mesh.ranks), world];
  const mesh = drawable.find(({ name }) => name === route().mesh)
    ?? drawable.find((mesh) => countRanks(mesh.ranks) === size);
  const group = details?.groups.find(({ tag }) => tag === route().group);
  return { ...job, drawable, mesh, group, details, states: rankStates(job), rank: pickedRank() };
}

/** The page prints numbers as 2,741, so it reads them that way too. */
export function pickedRank() {
  const typed = route().rank ?? "";
  return /^(\d{1,7}|\d{1,3}([, ]\d{3}))$/.test(typed) ? Number(typed.replace(/\D/, "")) : null;
}

/** What <rank-grid> is to draw. */
export function scene({ mesh, states, rank, group }) {
  return { dims: mesh.dims, ranks: mesh.ranks, states, picked: rank, lit: group?.identity.ranks };
}

export function meshCard(job) {
  const { summary, mesh, drawable } = job;
  const unfit = job.meshes.filter(({ ranks }) => !ranks).map((mesh) =>
    h("p.empty", null, `${mesh.name} (${shape(mesh)}) `,
      summary.world_size ? "doesn't fit this job's ranks." : "is drawn once the job has ranks."));
  if (!summary.world_size) return card("mesh", "Mesh", null, unfit);
  const running = job.pins[mesh.name];
  return card("mesh", mesh.name === WORLD ? "Ranks" : "Mesh",
    [
      mesh.name !== WORLD && h("span.shape", null, shape(mesh)),
      h("input", {
        type: "search", name: "rank", inputmode: "numeric", autocomplete: "off",
        placeholder: "Go to rank", "aria-label": "Go to rank",
      }),
    ],
    drawable.length > 1 && h("nav.tabs", { "aria-label": "Meshes" }, drawable.map(({ name }) =>
      h("a", { href: linkWith({ mesh: name }), "aria-current": name === mesh.name },
        name === WORLD ? "All ranks" : name))),
    summary.state !== "idle" && Number.isInteger(running) && running !== mesh.version
      && h("p.headline.warn", null,
        `This is version ${running}, which the job runs. It gets version ${mesh.version} when it restarts.`),
    mesh.is_used === false && summary.generation > 0
      && h("p.empty", null, "An operator applied this mesh. The job's latest run hasn't asked for it."),
    h("rank-grid"),
    legend(job),
    unfit);
}

function shape({ dims }) {
  return dims.map(({ name, size }) => `${name} ${size < 0 ? "any" : number(size)}`).join(" × ");
}

/** Each state in use, as a link to the next rank that is in it. */
function legend({ states, rank }) {
  const counts = RANK_STATES.map(() => 0);
  for (const state of states) counts[state]++;
  return h("ul.legend", null, RANK_STATES.map((state, index) => {
    if (!counts[index]) return null;
    const after = states.indexOf(index, (rank ?? -1) + 1);
    const href = linkWith({ rank: after < 0 ? states.indexOf(index) : after, group: null });
    return h("li", { "data-key": state.label },
      h("a", { href, title: "Pick the next one" },
        mark(state), h("b", null, number(counts[index])), ` ${state.label}`));
  }));
}

export function pickedCard({ rank, states, mesh, details, group }) {
  if (!route().rank) return null;
  const close = h("a.close", { href: linkWith({ rank: null, group: null }) }, "Close");
  const state = RANK_STATES[states[rank]];
  if (!state) {
    const range = states.length > 0 && ` Its ranks go from 0 to ${number(states.length - 1)}.`;
    return card("rank", `Rank ${route().rank}`, close, h("p.empty", null, "The job has no such rank.", range));
  }
  const place = expand(mesh.ranks).indexOf(rank);
  return card("rank", `Rank ${rank}`, [badge(state, state.label), close],
    facts([
      ["Coordinates", mesh.name !== WORLD
        && (place < 0 ? "not in this mesh" : coordinates(mesh.dims, place).join(", "))],
      ...(details?.workers ?? []).flatMap(({ host, pid, state }) =>
        [["Host", host], ["Pid", pid || null], ["Worker", state]]),
      ["Host", !details && "…"],
    ]),
    details?.groups.length > 0 && table(["Group", "Ranks", "Backend", "State"],
      details.groups.map(({ dims, identity, tag, site, live, connected }) => {
        const isLit = tag === group?.tag;
        return h("tr", { "data-key": tag, "aria-current": isLit },
          h("th", { scope: "row" },
            h("a", { href: linkWith({ group: isLit ? null : tag }), title: "Show it in the mesh" },
              dims.join(", ") || site || (countRanks(identity.ranks) === states.length ? "world" : "group")),
            h("code.tag", null, tag)),
          h("td", null, formatRanks(identity.ranks)),
          h("td", { title: identity.options },
            identity.backend, identity.lane && `, lane ${identity.lane}`),
          h("td", null, connected ? "connected" : live ? "live" : "not live"));
      })));
}
