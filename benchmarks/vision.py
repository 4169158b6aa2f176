"""Times a step of the visual_counting example with and without shared prefixes. Run it on an idle machine."""

import subprocess
import sys
import tempfile
from statistics import median

from speed import processor

from sapwood.training.run import Run

STEPS = 5

if __name__ == "__main__":
    print("| share_prefixes | seconds a step | tokens trained |\n|---|---|---|")
    for shares in ("true", "false"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "sapwood.examples.visual_counting", "--iterations", str(STEPS + 1)]
            command += ["--output-dir", folder, f"model.share_prefixes={shares}", "eval.every_steps=0"]
            subprocess.run(command, stdout=sys.stderr, check=True)
            lines = Run(folder).metrics()[1:]
        seconds, tokens = ([line[name] for line in lines] for name in ("step_seconds", "tokens_computed"))
        print(f"| {shares} | {median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f}) | {median(tokens):,} |")
    print(f"\n{processor()}")
