"""`picca-tui export`: writes a run's model, and says what it wrote."""

from picca_engine.api.export import export, index_advice
from picca_engine.errors import ExitCode, printable


def main(run: str, to: str, after: str | None, force: bool, onnx: bool = False) -> int:
    record = export(run, to, after=after, force=force, onnx=onnx)
    library, scores = record["library"], record["results"]["scores"]
    parts = {
        f"the merged model for {library}": library,
        "the peft adapter": True,
        "the certificate": record["certificate"],
        "the head": record["head"],
        "the ONNX files": record["onnx"],
    }
    tasks = sum(row["role"] != "held out" for row in scores)
    indexer = record["parent"] or "the base model"
    lines = [
        f"{record['run']}, after {record['tasks'][-1]} (task {len(record['tasks'])} of {tasks})",
        f"{to} holds {', '.join(part for part, written in parts.items() if written)} and the model card.",
        *([] if library else ["There is no merged model, as no library holds bridge as one."]),
        f"If {indexer} indexed your images: {' '.join(index_advice(record))}",
        "README.md there has the results, and the lines that load it.",
    ]
    print(*map(printable, lines), sep="\n")
    return ExitCode.DONE
