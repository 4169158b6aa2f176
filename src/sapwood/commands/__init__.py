"""What the command line and Python both call: launch, check, evaluate, sweep and export."""
