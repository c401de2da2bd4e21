"""Answers `planner.estimate`, with no weights and no GPU.

The model's own code runs on `meta` tensors. `weightless` answers each op with tensors of the right shape, and `values`
supplies the few contents that the code reads. `cuda` makes PyTorch choose the kernels that it would on the card.
`recorder` logs the allocations and times of a `step`, and `columns` replays them through a model of the allocator.
`answer` gathers the columns, their largest `batches` and the `changes` that would fit into one result.
"""
