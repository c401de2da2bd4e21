"""Makes a failing program as small as it will go while it still fails."""

from dataclasses import replace

from .program import AROUND, PLACES, Program
from .training import LOSSES


def shrink(program, fails):
    """Greedy. After a change that still fails, it goes on from the same position, since those before it just passed."""
    passing, start = set(), 0
    while True:
        candidates = list(enumerate(dict.fromkeys(smaller(program))))
        for at, candidate in candidates[start:] + candidates[:start]:
            if candidate == program or candidate in passing:
                continue
            if fails(candidate):
                program, start = candidate, at
                break
            passing.add(candidate)
        else:
            return program


def smaller(program):
    """Programs that are simpler by one change. The changes that save the most time come first."""
    plain, blocks = Program(), program.blocks
    yield replace(program, blocks=())
    for field in ("classes", *PLACES, "structure", "form"):
        yield replace(program, **{field: getattr(plain, field)})
    for at in range(len(blocks)):
        yield replace(program, blocks=blocks[:at] + blocks[at + 1 :])
    # Blocks that are alike change together, since a runtime treats repeated layers in its own way.
    for block in dict.fromkeys(blocks):
        for simpler in smaller_uses(block):
            yield replace(program, blocks=tuple(simpler if each == block else each for each in blocks))
    for place in PLACES:
        for simpler in smaller_uses(getattr(program, place)):
            yield replace(program, **{place: simpler})
    for steps in range(1, program.steps):
        yield replace(program, steps=steps)


def smaller_uses(uses):
    for at, use in enumerate(uses):
        options = [()]
        if use.name in AROUND:
            options.append(use.inner)
        elif use.inner:
            options.append((replace(use, name="each_cross_entropy" if use.name in LOSSES else "mlp"),))
        options += [(replace(use, inner=inner),) for inner in smaller_uses(use.inner)]
        options.append((replace(use, when=""),))
        yield from (uses[:at] + option + uses[at + 1 :] for option in options)
