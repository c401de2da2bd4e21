"""Bounds on input, far above any real model's, that keep a bad file from exhausting the machine."""

FILE_BYTES = 128 * 2**20  # after decompression
GZIP_RATIO = 250  # real graphs shrink 10 to 30 times
GZIP_FREE_BYTES = 4 * 2**20  # what may unpack at any ratio
OPS = 500_000
STEPS = 4 * OPS  # of a plan, in which an op may run several times
OBJECTS, LISTS = 6 * OPS, 12 * OPS  # of any kind, in the whole file
NESTING = 64  # lists, objects and blocks within each other
EXPRESSION_CHARACTERS = 1000
RANK = 64
LARGEST_NUMBER = 10**30
TOTAL_BYTES = 2**56  # of all values together, which leaves the solvers' 64-bit sums room
