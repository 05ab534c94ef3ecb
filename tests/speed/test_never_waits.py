"""Between refreshes a step asks nothing of the device that would make the host wait. No GPU is needed."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from picca_engine import Method, MethodSettings, PiccaError
from picca_engine.contract import events
from picca_engine.devices.placement import Placement
from picca_engine.training.step_log import StepLog
from tests.support.steps import PAPERS_PROMPT_TERM, TRAINED_METHODS, Stepper

# On CUDA each of these reads a status, a size or a value back.
WAITING = {
    *("_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_lstsq", "linalg_pinv", "linalg_matrix_exp"),
    *("_linalg_check_errors", "cholesky", "cholesky_solve", "cholesky_inverse"),
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"),
}


class Waited(AssertionError):
    pass


class NoWaiting(TorchDispatchMode):
    def __init__(self, device="cpu"):
        """`device` plays the GPU."""
        super().__init__()
        self.device = torch.device(device)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in WAITING and args[0].device == self.device:
            raise Waited(name)
        if func is torch.ops.aten._fused_adamw_.tensor_lr:
            # It has no kernel for `meta`. On CUDA it reads a rate that is on the device there.
            assert kwargs["lr"].device == args[0][0].device
            func, kwargs = torch.ops.aten._fused_adamw_.default, kwargs | {"lr": 0.0}
        result = func(*args, **(kwargs or {}))
        tensors = [
            leaf for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf) and leaf.ndim
        ]
        if len({tensor.device for tensor in tensors}) > 1:
            raise Waited(f"{name} copies between the host and the device")
        return result


class OnMeta(Placement):
    """Tensors there have no values, so reading one back raises. Only `put` may bring data over."""

    def put(self, values):
        with _disable_current_modes():
            return super().put(values)

    def home_for(self, size):
        return self.device


@pytest.mark.parametrize(
    "waits",
    [
        *(torch.linalg.eigh, torch.linalg.svd, torch.linalg.cholesky, torch.linalg.inv),
        lambda matrix: torch.linalg.solve(matrix, matrix),
        lambda matrix: torch.cholesky_solve(matrix, matrix),
        lambda matrix: float(matrix.sum()),
        lambda matrix: matrix.to("meta"),
        lambda matrix: torch.eye(3, device="meta")[torch.tensor([0, 1])],
    ],
)
def test_the_mode_rejects_what_would_wait(waits):
    with pytest.raises(Waited), NoWaiting():
        waits(torch.eye(3))


@pytest.mark.parametrize("method", ["picca", "picca-paper"])
def test_only_refresh_steps_decompose(tiny, method):
    stepper = Stepper(tiny, "method.refresh_every=3", "method.alpha=0.01", method=method).in_second_task()
    stepper.step()
    with NoWaiting():
        stepper.losses(2)
    with pytest.raises(Waited, match=r"eigh|svd"), NoWaiting():
        stepper.step()


# These read values back before a task's first step, which cannot be done on `meta`. Each with its terms.
SET_UP_ON_THE_HOST = {"zscl": {"distil", "pull"}, "gift": {"distil", "pull", "align"}}
SET_UP_ON_THE_HOST |= {"keeplora": set(), "lada": {"replay"}}


@pytest.mark.parametrize(
    ("method", "overrides"),
    [
        *((method, []) for method in TRAINED_METHODS if method not in SET_UP_ON_THE_HOST),
        ("picca", ["train.augment=true", "train.micro_batch=24", "benchmark.protocol=xtail"]),
        ("picca", PAPERS_PROMPT_TERM),
        ("picca", ["method.lambda1=0", "method.lambda2=0", "method.lambda3=0"]),
    ],
)
def test_a_step_reads_nothing_back(tiny, method, overrides):
    # Aiming and the head's fit read back, before a task's first step.
    overrides = [*overrides, *["method.aim=false", "head.name=none"] * (method == "picca")]
    real = Stepper(tiny, *overrides, method=method).in_second_task()
    real.step()
    stepper = Stepper(tiny, *overrides, method=method, placement=OnMeta(torch.device("meta")))
    ours, theirs = stepper.learner.method, real.learner.method
    ours.carried, ours.running.values = (
        {name: tensor if name == "prompts" else tensor.to("meta") for name, tensor in state.items()}
        for state in (theirs.carried, theirs.running.values)
    )
    stepper.begin(1)
    next(stepper.batches)
    with NoWaiting("meta"):
        losses, finite = stepper.step()
    assert losses.keys() == real.step()[0].keys()
    with pytest.raises(RuntimeError, match="meta"):
        bool(finite)


@pytest.mark.parametrize(("method", "more"), SET_UP_ON_THE_HOST.items())
def test_a_step_that_is_set_up_on_the_host_calls_nothing_that_waits(tiny, method, more):
    # Crops are drawn on the host, which this mode cannot tell from the device.
    stepper = Stepper(tiny, "train.augment=false", method=method).in_second_task()
    with NoWaiting():
        assert stepper.step()[0].keys() == {"task", *more}


def test_logged_values_are_read_only_once_the_device_has_them():
    written, finished = [], set()
    log = StepLog(SimpleNamespace(write=written.append), Placement())

    def add(step):
        stopwatch = SimpleNamespace(
            stop=lambda: None, is_done=lambda: step in finished, milliseconds=lambda: 2
        )
        event = events.Step(step=step, task=0, task_step=step, losses={})
        log.add(
            event, {"task": torch.tensor(step / 2)}, torch.tensor(True), {"n": torch.tensor(step)}, stopwatch
        )

    add(1)
    add(2)
    assert written == []
    finished.add(1)
    add(3)
    assert [event.step for event in written] == [1]
    log.flush()
    assert [(event.losses, event.ms) for event in written] == [({"task": loss}, 2) for loss in (0.5, 1, 1.5)]
    assert [event.figures for event in written] == [{"n": step} for step in (1, 2, 3)]


def test_logging_a_figure_reads_nothing_back():
    method = Method(MethodSettings(), SimpleNamespace(model=None))
    with NoWaiting("meta"):
        method.log_figure("spread", torch.ones(3, device="meta", requires_grad=True).mean())
    assert method.logged_figures["spread"].is_meta and not method.logged_figures["spread"].requires_grad
    for value in (torch.ones(2), "1", None):
        with pytest.raises(PiccaError, match="one number"):
            method.log_figure("spread", value)
