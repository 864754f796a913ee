"""Prints the Grafana dashboard as JSON. `make dashboard` writes it into the chart."""

import itertools
import string
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")


def gauge(name: str, by: str = "training_job") -> str:
    # `max`, not `sum`: around a failover, the last scrapes of two leaders overlap.
    return f'max by ({by}) (meshkeeper_{name}{{training_job=~"$training_job"}})'


def counted(name: str, by: str = "training_job", window: str = "5m") -> str:
    """How many of a rare event there were, over all leaders in the window."""
    series = f'meshkeeper_{name}_total{{training_job=~"$training_job"}}'
    return f"round(sum by ({by}) (increase({series}[{window}])))"


def quantile(q: float, name: str, by: str = "le") -> str:
    return (
        f"histogram_quantile({q}, sum by ({by}) (rate(meshkeeper_{name}_bucket[$__rate_interval])))"
    )


def of_coordinators(expression: str) -> str:
    return f"{expression} and on (job, instance) meshkeeper_leader"


def steps(base: str, *above: tuple[float, str]) -> dashboard.ThresholdsConfig:
    levels = [model.Threshold(value=value, color=color) for value, color in above]
    config = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE)
    return config.steps([model.Threshold(color=base), *levels])


def query(expression: str, ref: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(ref)


def number(title: str, description: str, expression: str) -> stat.Panel:
    # An instant query: the last point of a range would outlive the job that it came from.
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .with_target(query(expression).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_mode(style.BigValueColorMode.VALUE)
        .text_mode(style.BigValueTextMode.VALUE)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .thresholds(steps("blue"))
        .no_value("-")
        .span(4)
        .height(4)
    )


def graph(title: str, description: str, series: dict[str, str]) -> timeseries.Panel:
    """`series` maps each legend to its query."""
    targets = zip(string.ascii_uppercase, series.items(), strict=False)
    legend = common.VizLegendOptions().show_legend(True).calcs([])
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .targets([query(expr, ref).range().legend_format(name) for ref, (name, expr) in targets])
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(
            legend.display_mode(style.LegendDisplayMode.LIST).placement(
                style.LegendPlacement.BOTTOM
            )
        )
        .tooltip(
            common.VizTooltipOptions()
            .mode(style.TooltipDisplayMode.MULTI)
            .sort(style.SortOrder.DESCENDING)
        )
        .show_points(style.VisibilityMode.NEVER)
        .line_width(2)
        .fill_opacity(10)
        .min(0)
        .span(8)
        .height(7)
    )


def counts(title: str, description: str, series: dict[str, str]) -> timeseries.Panel:
    """A graph of whole numbers, which change in steps."""
    panel = graph(title, description, series).decimals(0).axis_soft_max(4)
    return panel.line_interpolation(style.LineInterpolation.STEP_AFTER)


LIVE = gauge("groups_live", "training_job, backend")
CONNECTED = f"sum by (training_job) ({gauge('groups_connected', 'training_job, backend')})"
VERDICTS = gauge("verdict", "training_job, verdict")
LINKS = gauge("links", "training_job, state")

# The panels of each row. The first has no heading.
ROWS: dict[str, list[Any]] = {
    "": [
        number(
            "Live groups",
            "Distinct process groups, each counted once. A job's default group is one of them.",
            f"sum({LIVE})",
        ),
        number(
            "Workers connected",
            "Workers that the leader can reach.",
            f"sum({gauge('workers_connected')})",
        ),
        number(
            "Workers missing",
            "Expected and not connected, in jobs that have any worker connected.",
            f"sum(clamp_min({gauge('workers_expected')} - ({gauge('workers_connected')} > 0), 0))"
            " or vector(0)",
        ).thresholds(steps("green", (1, "red"))),
        number(
            "Oldest wait",
            "How long the oldest request has waited. `meshkeeper describe JOB` says for whom.",
            f"max({gauge('oldest_wait_seconds')})",
        )
        .unit("s")
        .thresholds(steps("green", (30, "orange"), (120, "red"))),
        number(
            "Errors",
            "Requests that failed in the selected time range.",
            f"sum({counted('errors', window='$__range')}) or vector(0)",
        ).thresholds(steps("green", (1, "orange"))),
        number(
            "Leaders",
            "One for each installation. With none, new requests wait and training goes on.",
            "sum(meshkeeper_leader) or vector(0)",
        ).thresholds(steps("red", (1, "green"))),
        counts(
            "Live groups by job and backend",
            "Flat once a job has started. Steady growth means that groups are never released.",
            {"{{training_job}} {{backend}}": LIVE},
        )
        .stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
        .fill_opacity(35)
        .span(16)
        .height(9),
        bargauge.Panel()
        .title("Live groups now")
        .description("The ten jobs with the most.")
        .with_target(
            query(f"sort_desc(topk(10, sum by (training_job) ({LIVE})))")
            .instant()
            .legend_format("{{training_job}}")
        )
        .display_name("${__field.labels.training_job}")
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .orientation(style.VizOrientation.HORIZONTAL)
        .display_mode(style.BarGaugeDisplayMode.BASIC)
        .sizing(style.BarGaugeSizing.MANUAL)
        .max_viz_height(48)
        .thresholds(steps("blue"))
        .decimals(0)
        .min(0)
        .span(8)
        .height(9),
    ],
    "Hung and slow jobs": [
        graph(
            "Time hung",
            "A line that keeps rising is a hang. Run `meshkeeper diagnose JOB`.",
            {
                "{{training_job}}": gauge("hung_seconds"),
                "{{training_job}} quiet": gauge("quiet_seconds"),
            },
        )
        .unit("s")
        .axis_soft_max(10)
        .span(6),
        counts(
            "Blocked ranks and culprits",
            "The ranks that a hang blocks, and those that a hung or slow job waits for.",
            {
                "{{training_job}} blocked": gauge("ranks_blocked"),
                "{{training_job}} culprits": gauge("culprits"),
            },
        ).span(6),
        graph(
            "Slowdown",
            "How many times as long as their peers a job's slow ranks work. 0 if it has none.",
            {"{{training_job}}": gauge("slowdown")},
        )
        .axis_soft_max(2)
        .span(6),
        counts(
            "Jobs by verdict",
            "As `meshkeeper get jobs` shows it. A job that isn't running is `unknown`.",
            {"{{verdict}}": f"sum by (verdict) ({VERDICTS}) > 0"},
        )
        .no_value("No jobs")
        .span(6),
    ],
    "Reuse": [
        counts(
            "Groups built",
            "Since the leader took over, each counted once, default groups aside.",
            {"{{training_job}}": gauge("groups_built_total")},
        ),
        counts(
            "Groups connected and never used",
            "NCCL connects at a group's first use, and only then takes GPU memory.",
            {
                "{{training_job}} connected": CONNECTED,
                "{{training_job}} never used": f"sum by (training_job) ({LIVE}) - {CONNECTED}",
            },
        ),
        counts(
            "Reuse hits",
            "Since the leader took over: how often a worker got a group that it already had.",
            {"{{training_job}}": gauge("reuse_hits_total")},
        ),
    ],
    "Stuck requests": [
        counts(
            "Waiting requests",
            "Workers that wait for their peers.",
            {"{{training_job}}": gauge("requests_waiting")},
        ),
        graph(
            "Oldest wait by job",
            "A line that keeps rising is a stuck request. Run `meshkeeper describe JOB`.",
            {"{{training_job}}": gauge("oldest_wait_seconds")},
        )
        .unit("s")
        .axis_soft_max(10),
        counts(
            "Errors by kind, per 5 minutes",
            "Each worker that gets an error counts.",
            {"{{training_job}} {{kind}}": f"{counted('errors', 'training_job, kind')} > 0"},
        ).no_value("No errors"),
    ],
    "Restarts": [
        counts(
            "Workers connected and expected",
            "A gap is a job that is starting, or has lost workers.",
            {
                "{{training_job}} connected": gauge("workers_connected"),
                "{{training_job}} expected": gauge("workers_expected"),
            },
        ).override_by_query(
            "B",
            [
                model.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
                model.DynamicConfigValue("custom.fillOpacity", 0),
            ],
        ),
        counts(
            "New generations, per 5 minutes",
            "Each start, restart and recovery makes one.",
            {"{{training_job}}": counted("generations")},
        ),
        counts(
            "Groups kept and rebuilt by recoveries",
            "Since the leader took over: what `recover()` carried over, and what it built again.",
            {
                "{{training_job}} kept": gauge("groups_kept_total"),
                "{{training_job}} rebuilt": gauge("groups_rebuilt_total"),
            },
        ),
    ],
    "Launches": [
        counts(
            "Nodes and spare nodes",
            "Under `meshkeeper launch`. With no spare, a lost node means a wait or a smaller job.",
            {
                "{{training_job}} seated": gauge("nodes"),
                "{{training_job}} spare": gauge("spare_nodes"),
            },
        ),
        counts(
            "Restarts of all workers",
            "Since the job was last launched. `meshkeeper events JOB` has each one's reason.",
            {"{{training_job}}": gauge("restarts_total")},
        ),
        graph(
            "Time waiting for nodes",
            "To start or to restart. `meshkeeper diagnose JOB` says for which.",
            {"{{training_job}}": gauge("node_wait_seconds")},
        )
        .unit("s")
        .axis_soft_max(10),
    ],
    "Goodput and hosts": [
        graph(
            "Goodput",
            "The useful share of a job's time. `meshkeeper goodput JOB` names hosts and lines.",
            {"{{training_job}}": gauge("goodput")},
        )
        .unit("percentunit")
        .max(1),
        graph(
            "Time lost, by cause",
            "Since each job first ran.",
            {"{{training_job}} {{cause}}": f"{gauge('lost_seconds', 'training_job, cause')} > 0"},
        ).unit("s"),
        counts(
            "Faults by host",
            "The ten worst hosts, over all jobs. `meshkeeper describe host NAME` lists the faults.",
            {"{{host}}": "topk(10, max by (host) (meshkeeper_host_faults) > 0)"},
        ).no_value("No faults"),
    ],
    "Elastic jobs": [
        counts(
            "Spares",
            "Workers without a rank. At 0, the next death means a wait or a smaller job.",
            {"{{training_job}}": gauge("spares")},
        ),
        counts(
            "Ranks dropped",
            "How far below the size of its launch a job runs.",
            {"{{training_job}}": f"{gauge('launch_size')} - {gauge('workers_expected')}"},
        ),
        counts(
            "Spares used, resizes and evictions",
            "Since the leader took over. `meshkeeper events JOB` has each one.",
            {
                "{{training_job}} spares used": gauge("spares_used_total"),
                "{{training_job}} resizes": gauge("resizes_total"),
                "{{training_job}} evictions": gauge("evictions_total"),
            },
        ),
    ],
    "Links between jobs": [
        counts(
            "Links by state",
            "Each counts once for each of its jobs. `meshkeeper get links` says who is awaited.",
            {"{{training_job}} {{state}}": f"sum by (training_job, state) ({LINKS}) > 0"},
        )
        .no_value("No links")
        .span(12),
        counts(
            "Links built and broken",
            "Since the leader took over. A link that is released doesn't count as broken.",
            {
                "{{training_job}} built": f"{gauge('links_built_total')} > 0",
                "{{training_job}} broken": f"{gauge('links_broken_total')} > 0",
            },
        )
        .no_value("No links")
        .span(12),
    ],
    "Coordinator health": [
        counts(
            "Leadership",
            "1 for the leader, 0 for a standby.",
            {"{{instance}}": "meshkeeper_leader"},
        ).axis_soft_max(1),
        graph(
            "Request latency, 99th percentile",
            "By kind of request. It includes the wait for the slowest peer.",
            {"{{request}}": quantile(0.99, "request_seconds", "le, request")},
        )
        .unit("s")
        .no_value("No requests")
        .show_points(style.VisibilityMode.AUTO),
        graph(
            "Store commit latency",
            "Definitions, tags, generations, events, and one heartbeat for all jobs.",
            {
                "median": quantile(0.5, "store_commit_seconds"),
                "99th percentile": quantile(0.99, "store_commit_seconds"),
            },
        )
        .unit("s")
        .no_value("No commits")
        .show_points(style.VisibilityMode.AUTO),
        counts(
            "Store errors, per 5 minutes",
            "Calls to SQLite or etcd that failed.",
            {"{{instance}}": "round(increase(meshkeeper_store_errors_total[5m]))"},
        ),
        graph(
            "Memory",
            "Resident, for each coordinator.",
            {"{{instance}}": of_coordinators("process_resident_memory_bytes")},
        ).unit("bytes"),
        graph(
            "CPU",
            "As a share of one core, which is about all that a coordinator can use.",
            {"{{instance}}": of_coordinators("rate(process_cpu_seconds_total[$__rate_interval])")},
        ).unit("percentunit"),
    ],
}


def build() -> model.Dashboard:
    board = (
        dashboard.Dashboard("Meshkeeper")
        .uid("meshkeeper")
        .description("Process groups, workers and coordinators")
        .tags(["meshkeeper", "pytorch"])
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .time("now-1h", "now")
        .refresh("30s")
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(
            dashboard.QueryVariable("training_job")
            .label("Job")
            .datasource(SOURCE)
            .query("label_values(meshkeeper_workers_expected, training_job)")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(".+")
            .current(model.VariableOption(text="All", value="$__all"))
        )
    )
    ids = itertools.count(1)
    for heading, panels in ROWS.items():
        if heading:
            board.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.datasource(SOURCE).id(next(ids)))
    return board.build()


if __name__ == "__main__":
    print(JSONEncoder(sort_keys=True, indent=2).encode(build()))
