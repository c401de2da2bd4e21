"""A differential test of `planner.torch.apply`: seeded programs run beside eager, and failures shrink.

    python -m tests.torch.differential --seeds 0:5000 --jobs 8

A seed gives a `program` made of `features` and `training`, which `source` renders with pieces of `library`. The `judge`
compares what `running` it shows, in `isolation`, and `shrink` cuts a failure down. To cover something new, add a row to
a table. That changes what every seed means, so keep a failure as a test of its own, and not as a seed.
"""
