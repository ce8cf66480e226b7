"""Times whole networks in this checkout beside an earlier one, taking turns.

git worktree add ../first c43458e
python benchmarks/release.py ../first --images FASHION_MNIST_FOLDER

Each figure is what the job itself records for its training steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
PARTS = ("phenotyping", "images", "shapes")
TARGET_AMI = 0.914


def history(checkout: Path, command: str, *more: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as out:
        finished = subprocess.run(
            [
                sys.executable,
                "-m",
                "keras_caps_cli",
                *command.split(),
                *more,
                "--out",
                out,
            ],
            cwd=checkout,
            env={**os.environ, "PYTHONPATH": str(checkout)},
            capture_output=True,
            text=True,
        )
        if finished.returncode:
            raise SystemExit(finished.stderr)
        return json.loads(Path(out, "metrics.json").read_text())["history"]


def step_ms(rows: list[dict[str, float]]) -> float:
    """In the quickest epoch but the first, which compiles."""
    return 1000 * min(row["seconds"] for row in rows[1:]) / rows[0]["batches"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("earlier", type=Path, help="the other checkout")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--images", type=Path, help="IDX files; without it, TFDS's")
    parser.add_argument("--limit", type=int, default=640, help="images in an epoch")
    parser.add_argument("--shapes-epochs", type=int, default=2)
    flags = parser.parse_args()
    checkouts = {"earlier": flags.earlier.resolve(), "this": HERE}

    for model in ("spectral", "conv") if "phenotyping" in flags.parts else ():
        for name, checkout in checkouts.items():
            rows = history(checkout, f"phenotyping --model {model} --epochs 6")
            print(f"phenotyping, {model}, {name}: {step_ms(rows):.2f} ms a step")
    data = ["--data", str(flags.images.resolve())] if flags.images else []
    for network in ("capsnet", "matrix") if "images" in flags.parts else ():
        for name, checkout in checkouts.items():
            command = f"image_classification --network {network} --epochs 2"
            rows = history(checkout, f"{command} --limit {flags.limit}", *data)
            print(
                f"{network}, {name}: {rows[1]['seconds']:.1f} s an epoch of "
                f"{flags.limit} images, and {rows[0]['seconds']:.1f} s the first"
            )
    for name, checkout in checkouts.items() if "shapes" in flags.parts else ():
        seconds = 0.0
        for row in history(checkout, f"shapes --epochs {flags.shapes_epochs}"):
            seconds += row["seconds"]
            if row["val_ami"] >= TARGET_AMI:
                break
        print(f"shapes, {name}: validation AMI {row['val_ami']:.3f} in {seconds:.0f} s")


if __name__ == "__main__":
    main()
