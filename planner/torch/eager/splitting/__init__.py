"""Runs a wide product, and the row-wise ops that follow it, in chunks of rows.

A wide linear layer returns a `deferred` tensor, which stands for a `pending` call. Each op that treats rows
independently (`row_ops` knows which) only adds to its `expression`. As soon as the rows are narrow again, `chunks`
evaluates that a few rows at a time, so only wide values are ever put off. Any other use makes the whole tensor, and all
that follows from it, as eager would have. `sites` decides which products are deferred, and `counts` their chunks.
"""
