"""The HTML pages: `plan` for the plan of a graph, and `step` for an estimate or a report of a PyTorch step."""
