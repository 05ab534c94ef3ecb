"""Any task's images as image-text pairs."""

from picca_engine.data.tasks import Split, Task, fill


def pair_phrases(task: Task, split: Split) -> list[str]:
    """Each image's class name, or else its first (true) caption."""
    if task.kind == "classes":
        return [task.classes[label] for label in split.labels]
    return [captions[0] for captions in split.captions]


def pair_template(task: Task) -> str | None:
    return task.templates[0] if task.kind == "classes" else None


def pair_texts(task: Task, split: Split) -> list[str]:
    return [fill(pair_template(task) or "{}", phrase) for phrase in pair_phrases(task, split)]
