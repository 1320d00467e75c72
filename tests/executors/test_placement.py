"""Getting room on a cluster, against a model of one. `tests/flows` does the same on real ones."""

import json
import types

import pytest

from keepbest.config.loading import load_config
from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError, StoppedError
from keepbest.executors import machine
from keepbest.executors.ray import autoscaler, capacity, placement
from keepbest.system import cores

CPU, GPU = {"CPU": 1.0}, {"CPU": 1.0, "GPU": 1.0}


class Model:
    """Each node holds one worker. `spare` are those that its autoscaler may add, ten seconds after it is asked."""

    def __init__(self, monkeypatch, nodes=(), spare=None, busy=0):
        self.now, self.alive, self.spare, self.busy, self.coming, self.asked = 0.0, [*nodes], spare, busy, [], []
        self.events = {}
        monkeypatch.setattr(placement, "time", types.SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep))

    def sleep(self, seconds):
        self.now += seconds
        self.alive += [node for when, node in self.coming if when <= self.now]
        self.coming = [(when, node) for when, node in self.coming if when > self.now]
        for when in [when for when in self.events if when <= self.now]:
            self.events.pop(when)()

    def nodes(self):
        return self.alive

    def free(self):
        return self.alive[self.busy + sum(request.workers for request in self.asked if request.granted) :]

    def status(self):
        starting = {"spot": len(self.coming)} if self.coming else {}
        return autoscaler.Status(grows=self.spare is not None, starting=starting, tells=True)

    def ask(self, resources, workers):
        request = types.SimpleNamespace(workers=workers, granted=False)

        def is_granted():
            request.granted = request.granted or capacity.room_for(resources, self.free()) >= workers
            return request.granted

        def is_met(status):
            missing = workers - capacity.room_for(resources, self.free() + [node for _, node in self.coming])
            if met := capacity.room_for(resources, self.spare) >= missing:
                self.coming += [(self.now + 10, self.spare.pop()) for _ in range(missing)]
            return met

        request.is_granted, request.is_met = is_granted, is_met
        request.withdraw = lambda: self.asked.remove(request)
        self.asked.append(request)
        return request

    def room(self, heed=lambda: None, **request):
        return placement.Room(self, Resources(**request), 0, heed)


def test_a_cluster_at_zero_is_asked_and_the_wait_is_shown(monkeypatch, said):
    model = Model(monkeypatch, spare=[GPU, GPU])
    found = model.room(workers=2).wait()
    assert (found.size, found.device, model.asked) == (2, "gpu", []) and "which is starting 2 of spot" in said()


def test_auto_says_why_it_took_the_cpu(monkeypatch, said):
    assert Model(monkeypatch, spare=[CPU]).room().wait().device == "cpu"
    assert "auto chose the CPU, because the autoscaler adds no node for 1 worker with 1 CPU, 1 GPU" in said()


def test_what_can_never_be_met_is_refused_and_what_other_jobs_hold_is_waited_for(monkeypatch, said):
    for model in (Model(monkeypatch, [CPU]), Model(monkeypatch, spare=[CPU])):
        with pytest.raises(InputError, match="Asked for 2 workers"):
            model.room(workers=2, device="cpu").wait()
        assert model.now < 1 and not model.asked
    model = Model(monkeypatch, [CPU], spare=[CPU], busy=1)
    model.events[100] = lambda: setattr(model, "busy", 0)
    assert model.room(workers=2, device="cpu").wait().size == 2 and model.now > 100


def test_a_lost_node_is_waited_for_within_the_deadline_and_a_stop_ends_the_wait(monkeypatch):
    model, stopped = Model(monkeypatch, [CPU, CPU]), []

    def heed():
        if stopped:
            raise StoppedError

    (found := model.room(heed, workers=2)).wait()
    model.alive.pop()
    with pytest.raises(KeepbestError, match=r"within 600 seconds\. It was waiting for a lost node to return"):
        found.wait()
    model.events[model.now + 5] = lambda: stopped.append(True)
    with pytest.raises(StoppedError):
        found.wait()
    assert not model.asked


@pytest.mark.parametrize(
    ("nodes", "spare", "busy", "size"), [(3, None, 0, 3), (6, None, 4, 2), (1, 2, 0, 3), (0, 9, 0, 4)]
)
def test_a_range_takes_the_most_that_can_be_had(monkeypatch, nodes, spare, busy, size):
    model = Model(monkeypatch, [CPU] * nodes, spare and [CPU] * spare, busy)
    assert model.room(workers={"min": 2, "max": 4}, device="cpu").wait().size == size


def test_it_grows_only_to_a_size_that_divides_the_batch_and_backs_off_after_growing_for_nothing(monkeypatch, project):
    model = Model(monkeypatch, [CPU] * 2)
    config = load_config(project.config, {"workers.min": 1, "workers.max": 4, "batch_size": 8}).config
    found = placement.Room(model, config, 0)

    def larger_after(seconds):
        model.busy = 2
        sizes = {(model.sleep(1), found.larger())[1] for _ in range(seconds)}
        model.busy = 0
        return sizes - {None}

    assert found.wait().size == 2
    model.alive += [CPU]
    assert not larger_after(20)
    model.alive += [CPU]
    assert larger_after(2) == {4}
    model.alive.pop()
    assert found.wait().size == 2
    model.alive += [CPU]
    assert not larger_after(50) and larger_after(20) == {4}


@pytest.mark.parametrize(
    ("workers", "message"),
    [
        ({"min": 4, "max": 5}, "splits evenly over no number of workers from 4 to 5"),
        ({"min": 3, "max": 2}, "min is 3 and max is 2"),
        ({"min": 1}, '"workers.max" is missing'),
        ({"min": 1, "max": 2, "mxa": 3}, 'unknown key "workers.mxa"'),
        ({"min": 1, "max": 10**9}, "workers.max should be less"),
        ("some", "workers should be a valid integer"),
        (True, "workers should be a number"),
    ],
)
def test_a_bad_range_is_refused_once(project, workers, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_config(project.config, {"workers": workers})
    assert "\n" not in str(refusal.value)


def test_a_range_on_this_machine_takes_a_worker_for_each_core(project, monkeypatch):
    monkeypatch.setattr(cores, "allowed", lambda: 5)
    monkeypatch.setattr(cores, "present", lambda: 5)
    assert machine.settle(load_config(project.config, {"workers": {"min": 1, "max": 8}}).config).size == 3
    monkeypatch.setattr(cores, "allowed", lambda: 2)
    run = project.train(workers={"min": 1, "max": 8})
    assert run.state.attempts[0].workers == 2 and project.evaluate().record.examples == 25


def test_rays_first_autoscaler_is_told_from_a_fixed_cluster():
    def status(**report):
        return autoscaler.status_v1(json.dumps({"time": 1, "autoscaler_report": report}).encode())

    assert not status(active_nodes={"node_0a1b": 1}).grows and not autoscaler.status_v1(None).grows
    found = status(active_nodes={"head": 1}, pending_nodes=[["ip", "gpu", "waiting"]], pending_launches={"gpu": 2})
    assert (found.grows, found.starting, found.tells) == (True, {"gpu": 3}, False)


def test_room_that_is_granted_a_moment_after_it_was_asked_for_is_not_given_up(monkeypatch):
    model = Model(monkeypatch, [CPU])
    found = model.room(workers={"min": 1, "max": 2}, device="cpu")
    assert found.wait().size == 1
    model.alive += [CPU]
    ask = model.ask

    def granted_late(resources, workers):
        request, answers = ask(resources, workers), iter([False])
        request.is_granted = lambda: next(answers, True)
        return request

    monkeypatch.setattr(model, "ask", granted_late)
    assert [found.larger(), found.larger()] == [None, 2]
