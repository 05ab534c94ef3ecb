"""Takes dropped classes out of the sums that a head and a method carry."""

from collections.abc import Sequence

import torch
from torch import Tensor

from picca_engine.batches.texts import TextBank
from picca_engine.data.tasks import Task, every_class
from picca_engine.evaluation.heads import GaussianFit, LadaFit, RidgeFit
from picca_engine.evaluation.heads.gaussian import TINY, Domain
from picca_engine.methods.base import as_bytes, as_saved, from_bytes, prefixed, under
from picca_engine.methods.picca.method import Picca
from picca_engine.methods.picca.terms import boundary_sums_of
from picca_engine.training.learner import Learner

# The Gaussian head's tensors that have no row for each class.
POOLED = ("scatter", "tasks", "meanings", "anchor_mean", "centres", "bases")


@torch.no_grad()
def drop_classes(learner: Learner, is_kept: Sequence[Sequence[bool]], tasks: Sequence[Task]) -> None:
    """`is_kept` marks the classes that each task had, and `tasks` have those that remain."""
    method, head, put = learner.method, learner.head, learner.model.placement.put
    by_task = [put(torch.tensor(flags, dtype=torch.bool)) for flags in is_kept]
    if (kept := torch.cat(by_task)).all():
        return
    for index, stand_in in list(learner.stand_ins.items()):
        learner.stand_ins[index] = stand_in = stand_in.only(by_task[index])
        if not (stand_in.gaussians.has_mean.any() and stand_in.images.any()):
            del learner.stand_ins[index]
    if isinstance(head, GaussianFit):
        _drop_from_gaussian(head, kept)
    elif isinstance(head, RidgeFit):
        head.carried |= {
            name: head.carried[name][..., kept] for name in {"targets", "weights", "small"} & {*head.carried}
        }
    elif isinstance(head, LadaFit):
        method.carried |= {name: rows[kept] for name, rows in method.carried.items() if rows.ndim > 1}
        keys = zip(from_bytes(method.carried["classes"]), kept.tolist(), strict=True)
        method.carried["classes"] = as_bytes([key for key, stays in keys if stays])
    if (isinstance(method, Picca) or method.settings.name == "gift") and "prompts" in method.carried:
        prompts = list(dict.fromkeys(label.prompts[0] for label in every_class(tasks)))
        method.carried["prompts"] = as_bytes(prompts)
        if sums := under("boundary.", method.carried):
            with learner.served(tasks).loaded() as encoder:
                sums = boundary_sums_of(sums, TextBank(encoder, prompts).embed_all())
            method.carried |= as_saved(prefixed("boundary.", sums))


def _drop_from_gaussian(head: GaussianFit, kept: Tensor) -> None:
    """Removes their rows, and centres their tasks anew, as a centre would give a missing mean away."""
    before = head.carried
    state = head.carried = {name: rows if name in POOLED else rows[kept] for name, rows in before.items()}
    lengths, counts = state["lengths"].clone(), state["counts"] * state["means"].any(dim=1)
    for task in before["owners"][~kept].unique():
        rows = state["owners"] == task
        domain = Domain.around(state["means"][rows], counts[rows], state["bases"][task])
        state["centres"][task] = domain.centres[0]
        state["pointers"][rows], state["lengths"][rows] = domain.pointers, domain.lengths
        if "own_weights" in state:
            # This shifts all the task's scores alike.
            shares = counts[rows] / counts[rows].sum().clamp(min=1)
            shift = (shares @ state["own_weights"][rows]) * (counts[rows] > 0)[:, None]
            state["own_weights"][rows] -= shift
            state["own_offsets"][rows] -= (state["means"][rows] * shift).sum(dim=1)
            state["own_offsets"][rows] -= shares @ state["own_offsets"][rows]
    tasks, state["owners"] = state["owners"].unique(return_inverse=True)
    state["centres"], state["bases"] = state["centres"][tasks], state["bases"][tasks]
    _follow_cosines(state, lengths)
    head.solve()


def _follow_cosines(state: dict[str, Tensor], lengths: Tensor) -> None:
    """Moves gates and limits with the cosines, which are taken at a centre that was `lengths` away.

    An image at squared distance D from a mean, which is L from the centre, has a cosine near √(L / (L + D)).
    """
    distances = state["spreads"]
    if (limits := state.get("limits")) is not None:
        distances = torch.where(limits.any(dim=1), limits[:, 0].exp(), distances)
    squares = torch.stack([lengths, state["lengths"]]).clamp(min=0)
    was, now = (squares / (squares + distances).clamp(min=TINY)).sqrt()
    state["gates"][:, 0] -= state["gates"][:, 2] * (now - was)
    if limits is not None:
        limits[:, 1] += limits.any(dim=1) * (now - was)
