"""The command that tests the GPU path, at toy size on the CPU."""

import runpy
from pathlib import Path


def test_every_case_passes(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu.py"))["main"]
    assert main(["--device", "cpu", "--toy"]) == 0
    assert "| A round of OpenLLaMA-3B |" in capsys.readouterr().out
