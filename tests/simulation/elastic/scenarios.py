"""What is special about a schedule, beside its random mishaps. Each function sets one up."""


def plain(world):
    world.launch()


def stale_spare(world):
    """An earlier launch is killed, and its spare, which has no id, lives on."""
    earlier = [world.start(rank, "earlier", run_id="") for rank in range(world.plan.size)]
    world.start(None, "earlier", run_id="")
    for worker in earlier:
        world.clock.at(6, worker.kill)
    world.clock.at(6 + world.random.choice((0.01, 1, 5, 20)), world.launch)


def waiting_launch(world):
    """Neither launch has an id. The second has all its ranks and a spare as the first loses one."""
    world.run_id, world.disturbed = "", True
    ranks = world.launch(spares=not world.plan.can_shrink, calm=None)
    for rank in range(world.plan.size):
        world.clock.at(3, world.start, rank, "next")
    world.clock.at(world.random.uniform(5, 8), world.start, None, "next")
    world.clock.at(world.random.uniform(5, 10), world.random.choice(ranks).kill)


def raising_spare(world):
    """It raises in its set-up, and is restarted again and again."""
    world.launch(spares=0)
    world.start(None, defect="raises")


def unreachable_spare(world):
    """It reaches the coordinator and no peer, and comes before any good spare."""
    world.start(None, defect="unreachable")
    world.launch()


def hung_rank(world):
    _spoil_a_rank(world, "hangs", calm=110)


def failing_rank(world):
    """One rank's device fails in every attempt."""
    _spoil_a_rank(world, "fails", calm=25)


def _spoil_a_rank(world, defect, calm):
    """Mishaps come later, or they could take the only spare, or the last peer of that rank."""
    ranks = world.launch(spares=not world.plan.can_shrink, calm=calm)
    world.disturbed = True
    victim = world.random.choice(ranks)
    world.clock.at(world.random.uniform(4, 10), setattr, victim, "defect", defect)


def wiped_store(world):
    world.launch()
    world.clock.at(4.5, world.leader.wipe)


def absent_rank(world):
    plan = world.plan
    world.joins_in_loop = plan.can_shrink and world.random.random() < 0.7
    world.launch(spares=not world.joins_in_loop, absent=world.random.randrange(plan.size), calm=40)


def stopped(world):
    """Every rank handles SIGTERM, and exits with 0."""
    ranks = world.launch(spares=2, calm=None)
    world.clock.at(10, world.doom)
    for worker in ranks:
        world.clock.at(10, worker.stop)


def holders_lost(world):
    """All ranks but one die, and that one dies as the spares are seated."""
    *first, last = world.launch(spares=world.plan.size, calm=None)
    world.clock.at(10, world.doom)
    world.ambush = last
    for worker in first:
        world.clock.at(10, worker.kill)


ALL = (
    *(plain, plain, plain, stale_spare, waiting_launch, raising_spare, unreachable_spare),
    *(hung_rank, failing_rank, wiped_store, absent_rank, stopped, holders_lost),
)
