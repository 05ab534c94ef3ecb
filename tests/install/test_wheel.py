"""The built wheel, installed outside the checkout. Its dependencies are those of the tests."""

import json
import os
import subprocess
import sys


def test_the_wheel_runs_the_demo_from_any_folder(pytestconfig, tmp_path):
    def call(*command, **environment):
        done = subprocess.run(
            [sys.executable, *map(str, command)],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    call("-m", "build", "--no-isolation", "--outdir", "dist", pytestconfig.rootpath)
    (wheel,) = tmp_path.glob("dist/*.whl")
    site = tmp_path / "site"
    call("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    installed = {"PYTHONPATH": str(site)}
    where = "import picca_tui, picca_engine; print(picca_tui.__file__); print(picca_engine.__file__)"
    assert all(line.startswith(str(site)) for line in call("-c", where, **installed).splitlines())

    command, short = site / "bin" / "picca-tui", ("train.steps=1", "method.name=lora", "benchmark.shots=2")
    overrides = [f"--set={one}" for one in short]
    summary = json.loads(call(command, "batch", "demo", *overrides, "--json", **installed))
    assert (summary["status"], len(summary["matrix"])) == ("finished", 3)
    call(command, "report", summary["run_dir"], "--to", "report", **installed)
    assert (site / "picca_tui" / "dashboard" / "app.tcss").is_file()
    assert (site / "picca_engine" / "api" / "card.md.jinja").is_file()
