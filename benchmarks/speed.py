"""The whole product's speed: its targets, and every feature through each interface.

python benchmarks/speed.py femnist.parquet [targets] [features] [language] [deployed] [flower]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
PARTS = {
    "targets": "targets.py",
    "features": "features.py ordinary",
    "language": "features.py language",
    "deployed": "deployment.py overhead middling",
    "flower": "flower.py",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("femnist")
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    options = parser.parse_args()
    for part in options.parts:
        (script, *arguments), started = PARTS[part].split(), time.perf_counter()
        print(f"\n## {part}\n", flush=True)
        environment = os.environ | {"FEMNIST": options.femnist}
        subprocess.run([sys.executable, HERE / script, *arguments], env=environment, check=True)
        print(f"\n({time.perf_counter() - started:.0f} s)", flush=True)
