"""Faults in `allocate`: spare room against any one loss (`survive`), and the repair after a real one (`previous`)."""
