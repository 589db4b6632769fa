"""Experiments in throwaway workers, which tell a bad sample from a bad fork, a bad machine and bad code.

`runner.py` loads things in the `probes.py` that a backend provides. `trials.py` says whether a fault came
back, be it a death or an exception. `deaths.py` and `errors.py` choose the trials for a verdict.
"""
