"""The ways to run a model, behind one interface. `selection` chooses among them at load."""
