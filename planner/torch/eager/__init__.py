"""Runs a model within a budget, with no compiler: `planner.torch.apply`.

A GPU waits for Python, so all that is slow happens in a *recorded* step, and other steps only look its figures up.

**Tapes.** The forward pass is cut into `segments`: one for each of the model's repeated `blocks`, and one for the code
between two. The `taper` writes a segment's torch-level calls on a `tape`, and autograd saves a handle in place of each
tensor. A tape can empty those handles, and later `replay` its calls to fill them again. The model's own Python never
runs twice. A library's own layer skips even the writing, by `borrowing` the tape of a layer like it.

**Plans.** Tapes of like layers share a `structure`, and each structure has a `ladder`: minimum cuts at rising prices of
memory, which give the order in which to drop its values. No plan is made for the whole step. Before each pass, the
`meter` asks for the bytes that this pass needs, and `room` takes the cheapest rungs of all live tapes until they are
free. So a new length, a skipped layer or a second call needs no new plan. `restoring` fills the handles in backward,
`splitting` runs wide ops in chunks of rows, and `offloading` moves what is kept to the host.

**Records.** What a pass needs comes from a `record`, which a step made while the `watcher` measured its every op.
`history` says whether a record can speak for the step that is beginning, and `modes` turns that into the way that it
runs. `runtime` does this for each `step`, judges its peak against the `budget`, and notes it in the `journal`.

**Safety.** What is not known to be safe stays off the tape, and so is kept as eager would keep it. `traits` says what
is known of PyTorch's functions, and `known_code` of anyone else's. `guards` meets each write into something that a
dropped value is made from, with `refills` for streamed weights and `stale_casts` for autocast's cache. `wrapped` lets a
tape deal with DTensors and with other people's saved-tensor hooks.

`attaching` and `stand_ins` connect all this to a model and to PyTorch, and `device` is the one way to the hardware.
A model on several `cards` has one runtime for each.
"""
