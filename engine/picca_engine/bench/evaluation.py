"""A repeated evaluation of one test set, ours against the plain loop."""

import statistics
from typing import Any

from picca_engine.bench.clock import Clock, Spans, alternate, ratio
from picca_engine.bench.plain import Plain
from picca_engine.bench.workload import Workload
from picca_engine.contract.errors import Progress
from picca_engine.data.tasks import Stream
from picca_engine.evaluation.scorer import Scorer
from picca_engine.feeding.images import ImageReader


def race_evaluation(
    workload: Workload, reader: ImageReader, plain: Plain, clock: Clock, rounds: int, progress: Progress
) -> dict[str, Any]:
    """Images and prompts are timed apart too, as the whole depends on how many there are of each."""
    scorer, spans = Scorer(Stream([workload.task]), reader, workload.profile, None), Spans(clock)

    def ours() -> float:
        return clock.time(lambda: scorer.score(scorer.embed({0}), {0}))

    def theirs() -> float:
        return clock.time(lambda: plain.evaluate(reader.chunk, reader.workers))

    progress("filling the cache", 0, 0)
    ours()
    if not clock.placement.on_cpu:
        theirs()
    with spans.timing("picca", scorer.banks[0], "embed_all"), spans.timing("plain", plain, "embed_classes"):
        times = alternate({"plain": theirs, "picca": ours}, rounds, "timing evaluations", progress)
    images = {name: sum(found) - spans.total(name) for name, found in times.items()}
    return {
        "evaluation_speedup": ratio(times["plain"], times["picca"]),
        "evaluation_speedup_images": images["plain"] / images["picca"],
        "evaluation_speedup_prompts": spans.total("plain") / spans.total("picca"),
        "evaluation_ms": {name: statistics.median(found) for name, found in times.items()},
    }
