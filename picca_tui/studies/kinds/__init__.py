"""One file for each kind of study."""

from picca_tui.studies.kinds import ablation, capacity, drift, grid, orders, prompts
from picca_tui.studies.study import Kind

KINDS = {
    "ablation": Kind("Ablation", ablation.variants, ablation.analyse),
    "capacity": Kind("Certificate capacity", capacity.variants, capacity.analyse, ["--vary"]),
    "orders": Kind("Task orders", orders.variants, orders.analyse, ["--orders"]),
    "prompts": Kind("Perturbed prompts", prompts.variants, prompts.analyse, ["--draws"], prompts.measure),
    "drift": Kind("Drift against accuracy lost", drift.variants, drift.analyse, ["--vary"]),
    "grid": Kind("Grid", grid.variants, grid.analyse, ["--vary"]),
}
