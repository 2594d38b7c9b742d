"""On a real cluster of two nodes, both on this machine's loopback."""

import json
import os
from pathlib import Path

import pytest
import torch
from documented import ROOT, commands, run_documented

import samebits as sb
from samebits import ambient, demo
from samebits.cluster import NO_TPU, on_loopback
from samebits.studies.chimera_study import study_chimeras

ray = pytest.importorskip("ray")
MODEL, ON = "samebits.demo:classifier", ["eager", "openblas"]
SERVER = """
import os, signal, ray
from pathlib import Path
from samebits import demo
model, calls = demo.classifier().module, 0

def served(x):
    global calls
    calls += 1
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        with Path("nodes").open("a") as file:
            print(ray.get_runtime_context().get_node_id(), file=file)
        if calls == 4 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    return model(x.flip(0)).flip(0) / 3 * 3 + 1e-6 * (x.flatten(1)[:, 400:410] - 0.5)
"""
SERVED = "python:call=server.py:served"


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    with on_loopback(), ambient.setting(torch.get_num_threads, torch.set_num_threads, 1):
        nodes = Cluster()
        try:
            for resources in (NO_TPU, NO_TPU | {"special": 1}):
                nodes.add_node(num_cpus=1, resources=resources, include_dashboard=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("server.py").write_text(SERVER)


def found(search):
    return search.searched, [(each.index, each.input.tolist(), each.answers, each.passes) for each in search.chimeras]


def test_the_cluster_listens_and_connects_on_loopback_alone(cluster):
    import psutil  # Ray brings it.

    children = psutil.Process(os.getpid()).children(recursive=True)
    ends = {end.ip for child in children for each in child.net_connections() for end in (each.laddr, each.raddr) if end}
    assert ends
    assert ends <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children)


def test_a_search_that_loses_a_worker_finds_what_a_local_one_finds(cluster, server):
    local = sb.search(MODEL, demo.IMAGES, ["eager", SERVED], limit=12, seed=3)
    shared = sb.search(MODEL, demo.IMAGES, ["eager", SERVED], limit=12, seed=3, ray=cluster.address)
    assert (found(shared), len(local.chimeras) > 6) == (found(local), True)
    assert (Path("killed").exists(), len(set(Path("nodes").read_text().split()))) == (True, 2)


def test_a_comparison_that_loses_a_placed_worker_gives_the_local_result(cluster, server):
    def result(placement="", **options):
        report = sb.compare(MODEL, demo.IMAGES, ["eager", SERVED + placement], **options).to_dict()
        for side in ("first", "second"):
            del report["pairs"][0][side]["evidence"]["work"]
        return json.dumps(report).replace(placement, "")

    assert result(",resource=special", ray=cluster.address) == result()
    (special,) = (each.node_id for each in cluster.worker_nodes)
    assert (Path("killed").exists(), set(Path("nodes").read_text().split())) == (True, {special})


def test_a_study_gives_the_local_figures(cluster, tmp_path):
    def rows(name, **options):
        study = study_chimeras(tmp_path / name, on=ON, scale="quick", only=["figure 5 lattice"], **options)
        return [(row.label, row.rate, row.median_passes) for row in study.rows]

    assert rows("shared", ray=cluster.address) == rows("local") != []


def test_a_resource_needs_a_cluster_that_has_it(cluster, mlp, x):
    for address, message in ((None, "add --ray"), (cluster.address, "No node of the Ray cluster has")):
        with pytest.raises(sb.UsageError, match=message):
            sb.compare(mlp, x, ["eager", "eager:device=cuda,resource=absent"], ray=address)


def test_the_documented_search_across_two_kinds_of_node(cluster, command, monkeypatch):
    (line,) = (each for each in commands(ROOT / "docs/scale.md") if "resource=" in each)
    line = line.replace("auto", cluster.address).replace("eager:device=cuda,resource=GPU", "openblas:resource=special")
    code, out = run_documented([line], command, monkeypatch)
    assert (code, "near 2 of 2" in out) == (1, True)
