"""Renders a program as Python source that needs nothing from this package."""

import ast
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from textwrap import dedent, indent

from .program import AROUND, FEATURES
from .training import BACKWARDS, EVENTS, FORMS, FORWARDS, LOSSES, UPDATES

LOOP_PLACES = ("setup", "size", "start", "between", "end", "last", "after")
IMPORTS = {
    **{name: f"import {name}" for name in ("collections", "contextlib", "copy", "ctypes", "dataclasses", "functools")},
    **{name: f"import {name}" for name in ("pickle", "random", "types")},
    "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
    "np": "import numpy as np",
    "torch": "import torch",
    "nn": "from torch import nn",
    "F": "from torch.nn import functional as F",
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
    "planner": "import planner.torch",
}
MAIN = """
if __name__ == "__main__":
    def run(apply):
        S.seen = []
        list(train(apply, planner.torch.remove))
        return sorted(S.seen, key=lambda seen: seen[:2])

    eager = run(lambda model, **options: model)
    ours = run(lambda model, **options: planner.torch.apply(model, {budget!r}, split={split}, **options))
    for (number, name, wanted), (*_, got) in zip(eager, ours, strict=True):
        if torch.is_tensor(wanted) and torch.is_tensor(got) and wanted.shape == got.shape:
            if not torch.equal(wanted, got):
                print("step", number, name, "is off by", (wanted - got).abs().max(), "of", wanted.abs().max())
        elif repr(wanted) != repr(got):
            print("step", number, name, "is", got, "and in eager", wanted)
"""


def lines(*pieces):
    return "\n".join(piece for piece in pieces if piece)


def suite(head, *body):
    return f"{head}:\n{indent(lines(*body) or 'pass', '    ')}"


def gated(when, code, otherwise=""):
    if not (when and code):
        return code
    return lines(suite(f"if S.step {when}", code), otherwise and suite("else", otherwise))


def tidy(code):
    return dedent(code).strip("\n")


class Scope:
    """Renders the uses of one module or function, and collects what they need elsewhere."""

    def __init__(self, loop, is_functional=False):
        self.loop, self.is_functional = loop, is_functional
        self.init, self.later, self.attributes = [], [], Counter()

    def code(self, uses, plain="", width="D"):
        return lines(*(self.use(use, plain, width) for use in uses)) or plain

    def host(self, uses, plain=""):
        """The code of uses, each followed by what the actions in it do later."""
        return lines(*(self.use(use, plain, "D", is_host=True) for use in uses)) or plain

    def use(self, use, plain, width, is_host=False):
        feature = FEATURES[use.name]
        for place in LOOP_PLACES:
            when = use.when if use.name in EVENTS and place != "setup" else ""
            self.loop[place][gated(when, tidy(getattr(feature, place)))] = None
        init, code, later = self.own_names(map(tidy, (feature.init, feature.code, feature.later)))
        self.init.append(re.sub(r"\bW\b", width, init))
        is_around = use.name in AROUND
        inner = self.host(use.inner, plain) if is_around else self.code(use.inner, width=feature.width)
        filling = inner or "pass" * is_around
        code = re.sub(r"^( *)\.\.\.$", lambda hole: indent(filling, hole[1]), code, flags=re.MULTILINE)
        self.later.append(gated(use.when, later))
        if is_host:
            code, self.later = lines(code, *self.later), []
        return gated(use.when, lines(*code.splitlines()), inner if is_around else plain)

    def own_names(self, pieces):
        """Numbers the attributes that an earlier use has taken."""
        text = "\0".join(pieces)
        for name, made in re.findall(r"^self\.(\w+) = (.*)", text.split("\0")[0], re.MULTILINE):
            self.attributes[name] += 1
            own = name + (str(self.attributes[name]) if self.attributes[name] > 1 else "")
            text = re.sub(rf"\bself\.{name}\b", f"self.{own}", text)
            if self.is_functional and made.startswith("nn.Linear"):
                text = text.replace(f"self.{own}(", f"linear(self.{own}, ")
        return text.split("\0")


def module(name, init, forward, base="nn.Module", arguments="x"):
    methods = [suite("def __init__(self)", "super().__init__()", *init)]
    if forward:
        methods.append(suite(f"def forward(self, {arguments})", *forward))
    return suite(f"class {name}({base})", "\n\n".join(methods))


def model_classes(program, loop):
    structure, unpack = program.structure, FORMS[program.form][1]
    head = "self.head = nn.Linear(D, CLASSES)"
    if structure == "functional":
        scope = Scope(loop, is_functional=True)
        code = [unpack, *map(scope.host, (program.embedding, *program.blocks)), "return linear(self.head, x)"]
        return {"Model": module("Model", [*scope.init, head], code)}
    names = {block: f"Block{at}" for at, block in enumerate(dict.fromkeys(program.blocks))}
    classes, init, code = {}, [], []
    for name, uses, first in (("Stem", program.embedding, unpack), *((names[block], block, "") for block in names)):
        scope = Scope(loop)
        forward = [first, scope.host(uses), "return x"]
        classes[name] = module(name, scope.init, forward)
    if unpack or program.embedding:
        init, code = ["self.stem = Stem()"], ["x = self.stem(x)"]
    made = [f"{names[block]}()" for block in program.blocks]
    if structure in ("sequential", "named"):
        init += [f"self.part{at} = {block}" for at, block in enumerate(made)]
        code += [f"x = self.part{at}(x)" for at in range(len(made))]
    elif structure == "looped" and made:
        init.append(f"self.layer = {made[0]}")
        code.append(suite(f"for _ in range({len(made)})", "x = self.layer(x)"))
    else:
        init.append(f"self.layers = nn.ModuleList([{', '.join(made)}])")
        code.append(suite("for layer in self.layers", "x = layer(x)"))
    if structure == "sequential":
        return classes | {"Model": module("Model", [*init, head], [], "nn.Sequential")}
    if structure == "returns_loss":
        code.append('return self.head(x) if y is None else {"loss": loss_of(self.head(x), y)}')
        return classes | {"Model": module("Model", [*init, head], code, arguments="x, y=None")}
    return classes | {"Model": module("Model", [*init, head], [*code, "return self.head(x)"])}


def plain_code(table):
    return next(iter(table.values())).code


def scoring(program, loop):
    on_logits, given = Scope(loop), FORMS[program.form][0]
    actions, loss = on_logits.code(program.on_logits), Scope(loop).host(program.loss, plain_code(LOSSES))
    # A loss for each token takes the name `h`, and what comes later is meant for the logits.
    later = lines(*on_logits.later)
    body = [actions, later and "whole = h", loss, later and "h = whole", later, "return loss"]
    score = f'model({given}, y=y)["loss"]' if program.structure == "returns_loss" else f"loss_of(model({given}), y)"
    return {
        "loss_of": suite("def loss_of(h, y)", *body),
        "predict": suite("def predict(model, x)", f"return model({given})"),
        "score": suite("def score(model, x, y)", f"return {score}"),
    }


def training(program, loop):
    scope = Scope(loop)
    update = scope.host(program.update, plain_code(UPDATES))
    if not program.update:
        loop["setup"][next(iter(UPDATES.values())).setup] = None
    scope.code(program.events)
    inputs = "torch.randint(CLASSES, (rows, length))" if program.embedding else "torch.randn(rows, length, D)"
    step = suite(
        "def step(model, optimizer)",
        "rows, length = 4, 64",
        *loop["size"],
        f"x, y = {inputs}, torch.randint(CLASSES, (rows, length))",
        *loop["start"],
        scope.host(program.forward, plain_code(FORWARDS)),
        *loop["between"],
        scope.host(program.backward, plain_code(BACKWARDS)),
        'see("loss", loss)',
        'see("gradients", {name: weight.grad for name, weight in model.named_parameters()})',
        *loop["end"],
        update,
        *loop["last"],
        "see_state(model)",
    )
    each_step = suite(f"for S.step in range({program.steps})", "step(model, optimizer)", *loop["after"], "yield model")
    start = [f"restart({program.seed})", "model = Model()", *loop["setup"], "model = apply(model)"]
    return {"step": step, "train": suite("def train(apply, remove)", *start, each_step)}


@cache
def library():
    text = Path(__file__).with_name("library.py").read_text(encoding="utf-8")
    rows, found, name = text.splitlines(), defaultdict(list), None
    for node in ast.parse(text).body:
        name = node.targets[0].id if isinstance(node, ast.Assign) else getattr(node, "name", name)
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        found[name].append("\n".join(rows[first - 1 : node.end_lineno]))
    return {name: "\n\n\n".join(statements) for name, statements in found.items() if name}


def render(program, budget="min", split=True):
    """`train(apply, remove)` in the source yields the model after each step. Run as a script, it compares."""
    loop = {place: {} for place in LOOP_PLACES}  # each an ordered set of pieces
    own = model_classes(program, loop) | scoring(program, loop) | training(program, loop)
    sizes = {"D": "D = 32", "WIDE": "WIDE = 1088", "CLASSES": f"CLASSES = {program.classes}"}
    known = IMPORTS | sizes | library() | own | {"main": MAIN.format(budget=budget, split=split).strip()}
    needed, pending = set(), {"main"}
    while pending:
        needed.add(name := pending.pop())
        pending |= (names_in(known[name]) & known.keys()) - needed
    header = ["\n".join(known[name] for name in table if name in needed) for table in (IMPORTS, sizes)]
    body = [known[name] for name in known if name in needed and name not in IMPORTS | sizes]
    return "\n\n\n".join(["\n\n".join(header), *body]) + "\n"


def names_in(code):
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
