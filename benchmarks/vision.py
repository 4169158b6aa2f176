"""Times a step of the visual_counting example with and without shared prefixes. Run it on an idle machine."""

import subprocess
import sys
import tempfile

from measuring import processor, spread

from sapwood.runs.run_folder import Run

PICTURES = 53
"""That leaves 32 to train on, in batches of 8. So steps 2 to 4 meet new pictures, and steps 5 to 7 meet them again."""

if __name__ == "__main__":
    print("| share_prefixes | seconds a step, on new pictures | on ones seen before |\n|---|---|---|")
    for shares in ("true", "false"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "sapwood.examples.visual_counting", "--iterations", "7"]
            command += ["--batch-size", "8", "--output-dir", folder, f"env.pictures={PICTURES}", "eval.every_steps=0"]
            subprocess.run([*command, f"model.share_prefixes={shares}"], stdout=sys.stderr, check=True)
            seconds = [line["step_seconds"] for line in Run(folder).metrics()]
        print(f"| {shares} | {spread(seconds[1:4])} | {spread(seconds[4:])} |")
    print(f"\n{processor()}")
