"""Every feature through every interface. A job takes a number of samples, and gives its cost and the bare one."""

import json
import sys
from functools import cache, cached_property
from pathlib import Path

import meter
import subjects
import torch

import samebits as sb

SEARCH_PASSES = 12
TEST = "def test_same(samebits):\n    assert samebits.compare({!r}, {!r}, on={!r}, limit={}).verdict == 'rounding'\n"


class Jobs:
    def __init__(self, name, inputs, on, folder):
        self.name, self.subject, self.on, self.folder = name, subjects.SUBJECTS[name], on, Path(folder)
        self.inputs, self.source = str(inputs), f"hf:{self.subject.repository}"
        self.bare = subjects.Bare(self.subject, inputs)
        self.model, self.headed_source = sb.load_model(self.source), self.source
        if self.subject.head:
            self.bare.save_with_head(self.folder / "headed")
            self.headed_source = str(self.folder / "headed")
        self.bare.answer(self.bare.batches(1))
        self.results = {}
        self.in_process, self.as_program = cache(self._in_process), cache(self._as_program)

    @cached_property
    def headed(self):
        return sb.load_model(self.headed_source) if self.subject.head else self.model

    def _in_process(self, work, count, size=None):
        batches = self.bare.batches(count, size)
        return min(meter.function(lambda: getattr(self.bare, work)(batches))[:2] for _ in range(2 if count < 5 else 1))

    def _as_program(self, count):
        return meter.command([sys.executable, subjects.__file__, self.name, self.inputs, count, 2])

    def _times(self, repeats, *work):
        seconds, peak = self.in_process(*work)
        return repeats * seconds, peak

    def _program(self, count, bare):
        """The bare program, with its two runs' time replaced by that of other bare work."""
        seconds, peak = self.as_program(count)
        return seconds - 2 * self.in_process("answer", count)[0] + bare[0], peak

    def _command(self, verb, count, *more, source=None, on=None, codes=(0, 1)):
        backends = [word for each in on or self.on for word in ("--on", each)]
        words = [sys.executable, "-m", "samebits", verb, source or self.source, self.inputs, "--limit", count]
        return meter.command([*words, *backends, *more], codes)

    def _serving(self, module, count):
        calls = [self.bare.one_pass(each) for each in self.bare.batches(count)]
        if self.subject.inputs == "sounds":
            calls = [{"features": each["input_features"]} for each in calls]

        @torch.no_grad()
        def serve():
            for call in calls:
                module(**call)

        return self._in_turn(serve, count)

    def _in_turn(self, job, count):
        """The best of two turns each, since how memory was last used changes a pass's time more than these jobs do."""
        batches = self.bare.batches(count)
        turns = [[meter.function(each)[:2] for each in (job, lambda: self.bare.passes(batches))] for _ in range(2)]
        return list(map(min, zip(*turns, strict=True)))

    def _searching(self, searched, chimera_passes):
        """As many single forward passes as the search spent."""
        passes = sum(chimera_passes) + SEARCH_PASSES * (searched - len(chimera_passes))
        return self._times(passes / 2, "passes", 2, 1)

    def python_run(self, count):
        calls = [self.bare.one_pass(each) for each in self.bare.batches(count)]
        return self._in_turn(lambda: sb.run(self.bare.module, calls), count)

    def python_compare(self, count):
        *cost, result = meter.function(lambda: sb.compare(self.model, self.inputs, self.on, limit=count))
        assert result.verdict == "rounding", str(result)
        self.results[count] = result
        return cost, self._times(2, "answer", count)

    def python_reports(self, count):
        result = self.results.get(count) or sb.compare(self.model, self.inputs, self.on, limit=count)
        writers = (sb.write_json, sb.write_html, sb.write_junit, sb.write_sarif)
        cost = meter.function(lambda: [write(result, self.folder / write.__name__) for write in writers])[:2]
        return cost, self._times(2, "answer", count)

    def python_search(self, count):
        limit = count // self.subject.small
        *cost, found = meter.function(
            lambda: sb.search(self.headed, self.inputs, self.on, limit=limit, passes=SEARCH_PASSES)
        )
        assert found.searched == limit, str(found)
        return cost, self._searching(limit, [each.passes for each in found.chimeras])

    def python_locate(self, count):
        *cost, found = meter.function(lambda: sb.locate(self.model, self.inputs, self.on, limit=count))
        assert found.module is not None, str(found)
        return cost, self._times(2, "answer", count)

    def python_exact(self, count):
        return self._serving(self.exact, count)

    def python_guard(self, count):
        return self._serving(self.guard, count)

    def python_noise(self, count):
        """Keyed noise, or for tokens, which it cannot move, embedding noise."""
        module = self.model.module
        return self._serving(sb.embedding_noise(module) if self.model.text else sb.keyed_noise(module, "key"), count)

    def python_scan(self, count):
        cost = meter.function(lambda: sb.scan(self.headed, self.inputs, self.on, limit=count))[:2]
        return cost, self._times(2, "passes", count)

    def python_record(self, count):
        file = self.folder / f"python-{count}.run"
        cost = meter.function(lambda: sb.record(self.model, self.inputs, self.on[0], file, limit=count))[:2]
        return cost, self.in_process("answer", count)

    def command_compare(self, count):
        """With all four reports."""
        reports = [word for kind in ("json", "html", "junit", "sarif") for word in (f"--{kind}", self.folder / kind)]
        return self._command("compare", count, *reports), self.as_program(count)

    def command_search(self, count):
        file, limit = self.folder / "search.json", count // self.subject.small
        cost = self._command("search", limit, "--passes", SEARCH_PASSES, "--json", file, source=self.headed_source)
        passes = [each["passes"] for each in json.loads(file.read_text())["chimeras"]]
        return cost, self._program(count, self._searching(limit, passes))

    def command_locate(self, count):
        return self._command("locate", count), self.as_program(count)

    def command_scan(self, count):
        # Fewer than eight samples are too few for a verdict.
        cost = self._command("scan", count, source=self.headed_source, codes=(0, 2) if count < 8 else (0,))
        return cost, self._program(count, self._times(2, "passes", count))

    def command_record(self, count):
        cost = self._command("record", count, "-o", self.folder / f"command-{count}.run", on=self.on[:1])
        return cost, self._program(count, self.in_process("answer", count))

    def pytest_compare(self, count):
        (self.folder / "test_same.py").write_text(TEST.format(self.source, self.inputs, self.on, count))
        cost = meter.command([sys.executable, "-m", "pytest", "test_same.py"], folder=self.folder)
        return cost, self.as_program(count)

    @cached_property
    def exact(self):
        return sb.exact(self.model)

    @cached_property
    def guard(self):
        return sb.guard(self.headed, self.inputs, self.on, limit=self.subject.small)


NAMES = [name for name in vars(Jobs) if name.startswith(("python_", "command_", "pytest_"))]
