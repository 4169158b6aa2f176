"""A stand-in for Isaac Lab 3.0's launcher."""

from contextlib import contextmanager

running = []


def add_launcher_args(parser):
    parser.add_argument("--device", default="cuda:0")


@contextmanager
def launch_simulation(cfg, launcher_args=None):
    running.append(cfg)
    try:
        yield
    finally:
        print("closed the app", flush=True)
