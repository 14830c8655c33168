"""The real driver loop, with stand-in workers on a simulated clock."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest

from playfield.actors.actor import Collected
from playfield.cluster.driver.evaluations import Evaluations
from playfield.cluster.driver.every import Every
from playfield.cluster.driver.loop import Driver
from playfield.cluster.driver.phases import PhaseSchedule
from playfield.cluster.driver.speeds import ActorDemand
from playfield.cluster.metrics.monitor import Monitor
from playfield.cluster.run.folder import RunFolder
from playfield.cluster.terminal import Terminal
from playfield.learners.core.checkpoint import Counters
from playfield.learners.core.config.build import build_config
from playfield.learners.core.limiters import (
    CALLS_IN_FLIGHT,
    OfflineLimiter,
    PolicyLagLimiter,
    RecordingLimiter,
    ReplayRatioLimiter,
)
from playfield.learners.core.phase import Phase
from playfield.learners.core.worker import Trained
from playfield.replay.common.errors import PlayfieldError, WorkerLostError
from playfield.replay.common.stopwatch import Spent
from playfield.replay.prioritized.table import PrioritizedTable
from playfield.replay.queue import QueueTable
from playfield.replay.table import Table


def replay_phase(ratio=4, capacity=10**6):
    table = PrioritizedTable(capacity, batch_size=64, stack=4, gamma=1, n_step=8)
    return Phase("train", table, ReplayRatioLimiter(table, ratio, warmup_steps=5000))


def queue_phase(rollout_steps, rollouts_per_update, max_lag_updates):
    table = QueueTable(rollout_steps, 1, rollouts_per_update, max_lag_updates)
    return Phase("train", table, PolicyLagLimiter(table))


@dataclass(eq=False)
class Pending:
    due: float
    value: object

    def result(self):
        if isinstance(self.value, Exception):
            raise self.value
        return self.value


class Worker:
    """Serves calls in turn, each taking `seconds`, which may be a function of the time. From
    call `fails_at` it is dead or silent."""

    def __init__(self, world, seconds, fails_at=np.inf, silent=False):
        self.world, self.seconds, self.fails_at, self.silent = world, seconds, fails_at, silent
        self.calls, self.versions, self.starts_at = [], [], 0

    def call(self, method, size=0, *args):
        world, method = self.world, method.__name__
        if method == "ping":
            return Pending(self.starts_at, "ready")
        seconds = self.seconds(world.now) if callable(self.seconds) else self.seconds
        spent = Spent({"any": seconds})
        if method == "train":
            world.asked += size
            publish = args[1]
            value = Trained(
                size, {"updates": world.asked} if publish else None, {"loss": 1.0}, spent
            )
        else:
            version, weights, sequence, *_, sequence_step = args
            assert version == world.counters.weights_version and (weights or not version)
            self.versions.append(version)
            value = Collected(size * world.config.envs_per_actor * world.width, [], version, spent)
        due = max([world.now] + [call.due for call in self.calls[-1:]]) + seconds
        if len(self.calls) >= self.fails_at:
            due, value = (np.inf if self.silent else due), WorkerLostError("it died")
        elif method == "train":
            world.trainings.append((world.now, size))
        else:
            played_by = weights["updates"] if weights else world.first_update
            for part in range(world.width):
                world.requests.append((sequence + part * sequence_step, size, played_by, due))
        self.calls.append(Pending(due, value))
        assert sum(call.due > world.now for call in self.calls[-5:]) <= CALLS_IN_FLIGHT
        return self.calls[-1]


class World:
    """Plays the parts of the backend, the workers and the clock."""

    def __init__(
        self,
        actor_seconds=1,
        learner_seconds=1,
        counters=None,
        phases=None,
        actors=3,
        width=1,
        most_actors=None,
        **settings,
    ):
        settings = {"algo": "rainbow", "steps": 200_000, "eval_episodes": 0} | settings
        self.config = build_config(settings | {"log_every_seconds": 1e9})
        self.counters, self.now, self.history, self.saves = counters or Counters(), 0.0, [], []
        self.schedule = PhaseSchedule(
            self.config, phases or [replay_phase()], actors, self.counters, width=width
        )
        self.width, self.actor_seconds = width, actor_seconds
        self.first_update = self.asked = self.counters.updates
        self.demand = ActorDemand(actors, most_actors) if most_actors else None
        self.limiter = self.schedule.limiter
        self.requests, self.trainings, self.begun = [], [], []
        self.actors = [Worker(self, actor_seconds) for _ in range(actors)]
        self.learners, self.shards = [Worker(self, learner_seconds)], []
        self.replacements_fail_at, self.records = np.inf, False

    def wait(self, futures, timeout):
        assert futures, "deadlock: nothing is in flight"
        self.history.append((self.counters.env_steps, self.counters.updates))
        self.now = max(self.now, min(self.now + timeout, *(future.due for future in futures)))
        return [future for future in futures if future.due <= self.now]

    def put(self, value):
        return value

    def add_actor(self):
        self.actors.append(Worker(self, self.actor_seconds))
        self.actors[-1].starts_at = self.now + 5

    def replace_actor(self, index, last):
        self.actors[index] = Worker(self, 1, self.replacements_fail_at)

    def begin_phase(self, phase):
        self.begun.append((phase.name, self.counters.env_steps, self.counters.updates))
        return {"updates": self.counters.updates}

    def validate(self):
        return {}

    def flush(self):
        pass

    def end_save(self):
        pass

    def save(self):
        self.saves.append(self.now)
        return []


@pytest.fixture
def drive(monkeypatch, tmp_path):
    def run(world):
        monkeypatch.setattr("playfield.replay.common.clock.now", lambda: world.now)
        config, counters, folder = world.config, world.counters, RunFolder(tmp_path)
        monitor = Monitor(config, counters, folder, Terminal())
        stack.enter_context(monitor.running())
        evaluations = Evaluations(config, None, folder, monitor, counters)
        parts = world.schedule, counters, folder, evaluations, monitor, world.demand
        Driver(config, world, world, *parts, config.publish_every_seconds or 0).train(bool)
        return world

    with ExitStack() as stack:
        yield run


@pytest.mark.parametrize(("actor_seconds", "learner_seconds"), [(3, 1), (3, 10), (30, 1)])
def test_the_ratio_holds_whichever_side_is_slow(drive, actor_seconds, learner_seconds):
    world = drive(World(actor_seconds, learner_seconds, save_every_minutes=1e6))
    steps, updates = np.array(world.history).T
    ahead = steps - 5000 - 16 * updates
    assert ahead.max() <= world.limiter.lead and ahead[updates > 0].min() >= 0
    late = steps > 50_000
    assert 64 * updates[late] / (steps[late] - 5000) == pytest.approx(4, rel=0.1)
    assert (world.counters.env_steps, world.counters.updates) == (200_000, 195_000 // 16)
    segments = [len(actor.calls) for actor in world.actors]
    assert max(segments) - min(segments) <= 2
    # The slower side never waited for the driver.
    busiest = max(200_000 / 512 / 3 * actor_seconds, 195_000 / 512 * learner_seconds)
    assert world.now < 1.06 * busiest


def updates_per_second(world, start, end):
    return sum(size for now, size in world.trainings if start <= now < end) / (end - start)


@pytest.mark.parametrize(
    ("make_phase", "updates_per_call"), [(replay_phase, 32), (lambda: queue_phase(32, 1, 63), 1)]
)
def test_actors_are_added_until_the_learner_is_busy_and_again_when_it_speeds_up(
    drive, make_phase, updates_per_call
):
    """A call of either side stands for 512 steps, so the learner needs 5 actors, and later 10."""

    def learner_seconds(now):
        return 0.1 if now < 40 else 0.05

    settings = {"steps": None, "minutes": 1.5, "publish_every_updates": updates_per_call}
    world = drive(World(0.5, learner_seconds, None, [make_phase()], 1, most_actors=99, **settings))
    assert sum(actor.starts_at < 40 for actor in world.actors) == 7 and len(world.actors) == 13
    assert updates_per_second(world, 20, 40) == pytest.approx(10 * updates_per_call, rel=0.02)
    assert updates_per_second(world, 60, 90) == pytest.approx(20 * updates_per_call, rel=0.02)


def test_no_more_actors_start_than_there_is_room_for_nor_for_one_slow_call(drive):
    assert len(drive(World(0.5, 0.01, actors=2, most_actors=6)).actors) == 6
    hiccup = iter([1.0] * 30 + [50.0])
    assert len(drive(World(lambda _: next(hiccup, 1.0), 1, most_actors=99)).actors) == 3


def test_surplus_actors_take_turns_and_do_not_run_far_ahead_of_a_slow_learner(drive):
    world = drive(World(0.5, 1, actors=12, most_actors=12, save_every_minutes=1e6))
    steps, updates = np.array(world.history).T
    ahead = steps - 5000 - 16 * updates
    assert ahead[updates < 100].max() > 12 * 512 and ahead[updates > 2000].max() <= 6 * 512
    calls = [len(actor.calls) for actor in world.actors]
    assert max(calls) - min(calls) <= 2
    assert updates_per_second(world, 50, 350) == pytest.approx(32, rel=0.01)


@pytest.mark.parametrize(("seconds", "per_second"), [(0, 50), (0.09, 10)])
def test_weights_are_published_by_the_clock(drive, seconds, per_second):
    world = drive(World(0.03, 0.02, publish_every_seconds=seconds))
    assert world.counters.weights_version / world.now == pytest.approx(per_second, rel=0.05)


def test_ten_times_the_actors_get_no_more_requests_a_second(drive):
    rates = []
    for actors in (100, 1000):
        phases = [replay_phase(0.001, 10**8)]
        world = drive(World(phases=phases, actors=actors, steps=20_000_016))
        assert world.counters.env_steps == 20_000_016
        rates.append(len(world.requests) / world.counters.env_steps * actors)
    assert rates[1] == pytest.approx(rates[0], rel=0.01)
    assert World(actors=400).limiter.lead < replay_phase().table.capacity


@pytest.mark.parametrize("seed", range(40))
def test_the_lag_bound_holds_with_uneven_and_dying_actors(drive, seed):
    rng = np.random.default_rng(seed)
    per_update, lag, actors, before = (
        [1, 2, 5][seed % 3],
        *rng.integers([0, 1, 0], [13, 5, 9]).tolist(),
    )
    lag *= seed % 4 > 0
    width = int(rng.choice([1, 3]))
    per_update *= width
    phases, counters = [queue_phase(4, per_update, lag)], Counters(updates=before)
    options = {"steps": 6000, "save_every_minutes": 1, "stall_seconds": 30}
    options["publish_every_seconds"] = rng.choice([0, 100])
    world = World(1, rng.choice([0.1, 3]), counters, phases, actors, width, 6, **options)
    for actor in world.actors:
        actor.seconds, actor.fails_at = rng.choice([0.1, 1, 9]), rng.choice([3, np.inf])
        actor.silent = rng.random() < 0.5
    drive(world)

    rollouts = sorted(
        (sequence + i, weights, due)
        for sequence, rows, weights, due in world.requests
        for i in range(rows // 4)
    )
    asked = [now for now, updates in world.trainings for _ in range(updates)]
    assert [sequence for sequence, *_ in rollouts] == list(range(len(asked) * per_update))
    for sequence, weights, due in rollouts:
        assert 0 <= before + sequence // per_update - weights <= lag
        assert due <= asked[sequence // per_update]  # the learner never asks for what is not there
    assert 6000 <= counters.env_steps < 6000 + 16 * (32 + 4 * per_update)


@pytest.mark.parametrize(("lag", "seconds_per_update"), [(0, 1 + 1), (3, 1)])
def test_with_a_lag_actors_collect_while_the_learner_trains(drive, lag, seconds_per_update):
    world = drive(World(phases=[queue_phase(32, 3, lag)], save_every_minutes=1e6))
    assert world.now == pytest.approx(world.counters.updates * seconds_per_update, rel=0.03)


def test_a_minutes_budget_ends_the_run_and_saves_come_at_their_interval(drive):
    world = drive(World(minutes=70, steps=None, save_every_minutes=7, learner_seconds=5))
    assert 70 * 60 <= world.counters.seconds <= 70 * 60 + 2 * 5
    assert [int(at // 60) for at in world.saves] == list(range(7, 71, 7))


def test_a_resumed_run_owes_no_burst_of_updates(drive):
    counters = Counters(env_steps=105_000, updates=100_000 // 16, seconds=500)
    world = drive(World(actor_seconds=100, counters=counters, steps=110_000))
    assert max(updates for steps, updates in world.history if steps == 105_000) == 100_000 // 16


@pytest.mark.parametrize("silent", [False, True])
def test_a_lost_actor_is_replaced_and_gets_the_newest_weights(drive, silent):
    world = World(steps=100_000, stall_seconds=20)
    world.actors[1] = Worker(world, 1, fails_at=10, silent=silent)
    drive(world)
    assert (world.counters.actor_restarts, world.counters.env_steps) == (1, 100_000)
    assert world.actors[1].versions[0] > 0


@pytest.mark.parametrize("make_phase", [replay_phase, lambda: queue_phase(32, 1, 5)])
def test_an_actor_with_no_core_holds_up_no_one_and_works_once_it_has_one(drive, make_phase):
    world = World(phases=[make_phase()], steps=300_000)
    world.actors[0].starts_at, world.actors[1].starts_at = np.inf, 400
    drive(world)
    assert not world.actors[0].calls and world.actors[1].calls[0].due == pytest.approx(401, abs=2)
    assert world.counters.actor_restarts == 0 and len(world.actors[2].calls) > 400


def test_with_no_actor_at_all_the_run_ends(drive):
    world = World(actors=1)
    world.actors[0].starts_at = np.inf
    with pytest.raises(PlayfieldError, match="no actor has started"):
        drive(world)


def test_an_actor_that_keeps_dying_ends_the_run(drive):
    world = World()
    world.actors[0].fails_at = world.replacements_fail_at = 0
    with pytest.raises(PlayfieldError, match=r"it died \(3 times in a row\)"):
        drive(world)


def test_a_stalled_learner_ends_the_run_and_saves_nothing_more(drive):
    world = World(stall_seconds=90, save_every_minutes=1)
    world.learners = [Worker(world, 1, fails_at=80, silent=True)]
    with pytest.raises(PlayfieldError, match="learner-0 stalled: no answer in 90 s"):
        drive(world)
    assert len(world.saves) == 1


@pytest.mark.parametrize("jump", [1, 2, 5, 7])
def test_a_period_of_7_fires_10_times_in_70(jump):
    due = Every(7, start=0)
    assert sum(due(value) for value in range(0, 71, jump)) == 10


def test_progress_follows_the_budget_nearer_its_end():
    config = build_config({"algo": "rainbow", "steps": 1000, "minutes": 10})
    assert config.progress(Counters(env_steps=500, seconds=60)) == 0.5
    assert config.progress(Counters(env_steps=100, seconds=450)) == 0.75


def test_pretraining_runs_once_and_its_updates_are_no_debt_of_the_replay_phase(drive):
    phases = [Phase("pretrain", Table(), OfflineLimiter(), length=1000), replay_phase()]
    world = drive(World(phases=phases, steps=101_008, save_every_minutes=1e6))
    assert world.begun == [("pretrain", 0, 0), ("train", 0, 1000)]
    assert (world.counters.env_steps, world.counters.updates) == (101_008, 1000 + 96_008 // 16)
    first_learned_at = min(steps for steps, updates in world.history if updates > 1000)
    assert 5000 < first_learned_at <= 5000 + world.schedule.limiter.lead


def test_a_run_that_is_resumed_after_its_pretraining_goes_on_with_the_replay(drive):
    phases = [Phase("pretrain", Table(), OfflineLimiter(), length=1000), replay_phase()]
    stopped = drive(World(phases=phases, steps=21_008)).counters
    phases = [Phase("pretrain", Table(), OfflineLimiter(), length=1000), replay_phase()]
    world = drive(World(phases=phases, counters=stopped.model_copy(), steps=37_008))
    assert world.begun == [("train", 21_008, stopped.updates)]
    assert world.counters.updates == stopped.updates + 16_000 // 16


def test_steps_that_were_only_recorded_neither_warm_up_a_replay_nor_pay_for_updates():
    phases = [Phase("collect", None, RecordingLimiter(), length=5), replay_phase()]
    done = Counters()
    schedule = PhaseSchedule(build_config({"algo": "rainbow"}), phases, 1, done)
    done.episodes, done.env_steps = 5, 90_000
    assert schedule.advance(done)
    done.env_steps += 5000 + 16 * 32 - 1
    assert schedule.limiter.updates_to_run(done, 0) == 0
    done.env_steps += 1
    assert [schedule.limiter.updates_to_run(done, busy) for busy in (0, 32)] == [32, 0]
