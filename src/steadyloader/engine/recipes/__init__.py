"""Which samples each batch held, and its *recipe*: what it takes to make that batch again.

A recipe has the batch's keys, the states of the generators that it drew from, and its fingerprint. It has
none of the samples' contents. `trail.py` follows the batches that an iterator hands over, and feeds:

    recent.py        always            `loader.recent_batches`, which needs only the keys
    in_hand.py       under `run`       the last recipes, where the launcher finds them if the job fails
    record_file.py   with `record`     every recipe, in a file

`lines.py` gives a recipe its stored form, which `report/batch_records.py` reads for `replay`.
"""
