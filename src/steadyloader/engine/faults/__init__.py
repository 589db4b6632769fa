"""What a worker's death or error means, and what is done about it.

`handler.py` is the supervisor's fault policy. It passes each event to a `Recovery`, of which there is one for
each kind of dataset, in `map_style/` and `streams/`. Nothing here touches a worker or changes the schedule:
it returns actions. What it does by itself is to run `experiments/` and to write reports.
"""
