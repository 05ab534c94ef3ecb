"""Brings the sums of a parent run that was stored before `geometry/sums.py` had its rule under that rule.

Its images are gone and its tasks are added up, so this goes by what the sums themselves tell of their images.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from picca_engine.data.tasks import Task
from picca_engine.evaluation.heads import ClosedFormFit, GaussianFit, RidgeFit
from picca_engine.evaluation.heads.gaussian import ENOUGH_FREEDOM, Domain
from picca_engine.geometry.cca import with_ridge
from picca_engine.geometry.sums import FEWEST_IMAGES, NEGLIGIBLE, most_directions, thinned
from picca_engine.methods.keeplora import KeepLora
from picca_engine.methods.layer_inputs import input_towers
from picca_engine.methods.picca.issuing import Certified
from picca_engine.training.learner import Learner

NOTICE = (
    f"the parent's sums could give single images away, so classes of fewer than {FEWEST_IMAGES} images and "
    "the weaker directions are dropped from them. The parent's folder and its exports still hold them"
)


@torch.no_grad()
def thin_sums(learner: Learner, tasks: Sequence[Task], notify: Callable[[str], None]) -> None:
    method, head = learner.method, learner.head
    if isinstance(head, GaussianFit):
        _thin_gaussian(head)
    elif isinstance(head, RidgeFit):
        _thin_ridge(head)
    adapters = method.model.adapters
    private = {"image"} if all(task.kind == "classes" for task in tasks) else {"image", "text"}
    if isinstance(method, KeepLora):
        dropped = {f"basis.{layer}" for layer, tower in adapters.tower_of.items() if tower in private}
        method.carried = {name: basis for name, basis in method.carried.items() if name not in dropped}
    if isinstance(method, Certified):
        method.end_steps()
        method.thin_certificate()
        # Nothing tells how many images each of their classes had.
        method.carried = {
            name: sums for name, sums in method.carried.items() if not name.startswith("boundary.")
        }
        for name, tower in input_towers(adapters).items():
            if tower in private and (key := f"guard.{name}") in method.carried:
                method.carried[key] = _thin_root(method.carried[key])
                if not method.carried[key].any():
                    del method.carried[key]
    if isinstance(head, ClosedFormFit) or isinstance(method, KeepLora | Certified):
        notify(NOTICE)
    learner.obeys_rule = True


def _thin_root(root: Tensor) -> Tensor:
    """Its columns come strongest first, and it has at least as many images as live columns."""
    energies = root.square().sum(dim=0)
    count = most_directions(int((energies > NEGLIGIBLE * energies[0]).sum()))
    return root * (torch.arange(len(energies), device=root.device) < count)


def _thin_gaussian(head: GaussianFit) -> None:
    state = head.carried = dict(head.carried)
    if not head.learned:
        return
    # These were solved from a task's whole covariance. Without them, its classes keep to the shared one.
    for name in {"own_weights", "own_offsets"} & state.keys():
        del state[name]
    is_kept, domains, freedoms = state["counts"] >= FEWEST_IMAGES, [], []
    state["means"], state["gates"] = state["means"] * is_kept[:, None], state["gates"] * is_kept[:, None]
    for task, basis in enumerate(state["bases"]):
        in_task = state["owners"] == task
        counts, basis = (state["counts"] * is_kept)[in_task], basis.clone()
        freedoms.append((state["counts"][in_task] - 1).clamp(min=0).sum())
        basis[most_directions(int(counts.sum() - counts.count_nonzero())) :] = 0
        domains.append(Domain.around(state["means"][in_task], counts, basis))
    for name in ("centres", "bases", "pointers", "lengths"):
        state[name] = torch.cat([getattr(domain, name) for domain in domains])
    # The images of a small task weigh more, so the total counts as fewer images than it has.
    freedom = torch.stack(freedoms)
    weights = 1 / (freedom + ENOUGH_FREEDOM)
    images = (freedom @ weights).square() / (freedom @ weights.square()).clamp(min=1e-12)
    state["scatter"] = thinned(state["scatter"], round(float(images)))
    head.solve()


def _thin_ridge(head: RidgeFit) -> None:
    state = head.carried = dict(head.carried)
    # An embedding has unit length, so every image's features are about this long, and all are much alike.
    length = state["expansion"].norm() / (2 * len(state["expansion"])) ** 0.5
    counts = (state["targets"].norm(dim=0) / length).round()
    is_kept, fits = counts >= FEWEST_IMAGES, state["targets"].T @ state["weights"]

    def between(classes: Tensor) -> Tensor:
        """The part of the ridged gram that these classes' sums account for."""
        totals = state["targets"][:, classes]
        return totals @ torch.linalg.pinv(fits[classes][:, classes], hermitian=True) @ totals.T

    within = with_ridge(state["gram"], head.settings.ridge) - between(counts > 0)
    within = thinned(within, int((counts - 1)[is_kept].sum()))
    state["gram"] = with_ridge(within + between(is_kept), -head.settings.ridge)
    state["targets"] = state["targets"] * is_kept
    state["small"] = (counts > 0) & ~is_kept
    head.solve()
