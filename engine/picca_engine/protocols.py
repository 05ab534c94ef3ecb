"""One record for each protocol. Code asks a record's fields, never a protocol's name."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["classes", "captions", "concepts"]
"""What belongs to an image: a class, its captions, or a true and a false caption."""
METRICS: dict[Kind, str] = {
    "classes": "Accuracy",
    "captions": "Image-to-text R@1",
    "concepts": "Pair accuracy",
}


@dataclass(frozen=True)
class Protocol:
    kind: Kind
    meaning: str
    joint_labels: bool = False
    """Whether an image competes among all tasks' classes, and not only its own task's."""
    grows: bool = False
    """Whether the labels are those learned so far, with equal names as one class, as a user is served."""
    other_kinds: tuple[Kind, ...] = ()
    """What a task may hold instead of `kind`."""
    further_matrices: tuple[str, ...] = ()
    stepwise_forgetting: bool = False
    """Whether the benchmark's own formula for forgetting is reported too."""
    published_splits: Literal["coop", "torchvision"] = "torchvision"
    one_template: bool = False
    """Whether its official prompts are one template for all datasets, and not each dataset's own."""

    @property
    def metric(self) -> str:
        return METRICS[self.kind]

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.kind, *self.other_kinds)


ProtocolName = Literal["incremental", "mtil", "xtail", "retrieval", "concepts"]
DEFAULT_PROTOCOL: ProtocolName = "incremental"
PROTOCOLS: dict[str, Protocol] = {
    "incremental": Protocol(
        "classes",
        "An image competes among all classes learned so far, and equal names are one class.",
        joint_labels=True,
        grows=True,
        other_kinds=("captions",),
    ),
    "mtil": Protocol(
        "classes", "An image competes among its own task's classes; under \"xtail\", among all tasks'."
    ),
    "xtail": Protocol(
        "classes",
        "An image competes among all tasks' classes, later tasks' too.",
        joint_labels=True,
        published_splits="coop",
        one_template=True,
    ),
    "retrieval": Protocol(
        "captions",
        "Images and captions find each other.",
        further_matrices=("i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10"),
    ),
    "concepts": Protocol(
        "concepts", "An image has to prefer its true caption to a false one.", stepwise_forgetting=True
    ),
}


def protocols_for(kind: Kind) -> list[str]:
    return [name for name, protocol in PROTOCOLS.items() if kind in protocol.kinds]
