"""Two Ray workers against one: OMP_NUM_THREADS=1 python benchmarks/ray_scaling.py MODEL INPUTS COUNT BACKEND BACKEND"""

import sys
import time
from unittest import mock

import samebits as sb
from samebits.cluster import NO_TPU, WorkerPool, on_loopback


def timed(model, inputs, count, on, workers):
    """Seconds spent on the samples, seconds with the workers' start, and what was found."""
    real, searching = WorkerPool.map, []

    def watched(*args):
        start = time.perf_counter()
        yield from real(*args)
        searching.append(time.perf_counter() - start)

    with on_loopback() as ray, mock.patch.object(WorkerPool, "map", watched):
        ray.init("local", num_cpus=workers, resources=NO_TPU, include_dashboard=False)
        try:
            found = sb.search(model, inputs, on, limit=count, ray="local")
        finally:
            ray.shutdown()
    print(f"{workers}: {len(found.chimeras)} of {found.searched} in {searching[0]:.1f} s, {found.seconds:.1f} s in all")
    return searching[0], found.seconds, [(each.index, each.input.tolist()) for each in found.chimeras]


def main(model, inputs, count, *on):
    one, two = (timed(model, inputs, int(count), on, workers) for workers in (1, 2))
    print(f"{one[0] / two[0]:.2f} times as fast, {one[1] / two[1]:.2f} in all; the same chimeras: {one[2] == two[2]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
