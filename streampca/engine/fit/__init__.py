"""The first fit: choosing a solver, and each solver beside its plan."""
