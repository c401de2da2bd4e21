"""A program as plain data, and the seeded generator of programs."""

import random
import re
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import or_

from .features import ACTIONS, CHECKPOINTS, EMBEDDINGS, LAYERS, SETTINGS, WRAPPERS, Trait
from .training import AROUND_BACKWARD, BACKWARDS, EVENTS, FORMS, FORWARDS, LOSSES, UPDATES

AROUND = SETTINGS | WRAPPERS | AROUND_BACKWARD
TABLES = (LAYERS, ACTIONS, AROUND, EMBEDDINGS, LOSSES, FORWARDS, BACKWARDS, UPDATES, EVENTS)
FEATURES = reduce(or_, TABLES)
STRUCTURES = ("list", "sequential", "named", "looped", "functional", "returns_loss")


@dataclass(frozen=True)
class Use:
    name: str
    inner: tuple = ()  # the uses in its hole
    when: str = ""  # a condition on the step's number, such as ">= 3"


@dataclass(frozen=True)
class Program:
    """The defaults are the plainest program. An empty place gets the first feature of its table."""

    seed: int = 0
    steps: int = 5
    structure: str = "list"
    form: str = "tensor"
    classes: int = 16
    blocks: tuple = ()  # of tuples of uses
    embedding: tuple = ()
    on_logits: tuple = ()
    loss: tuple = ()
    forward: tuple = ()
    backward: tuple = ()
    update: tuple = ()
    events: tuple = ()

    def uses(self):
        return [use for uses in (*self.blocks, *(getattr(self, place) for place in PLACES)) for use in walk(uses)]

    def names(self):
        return {use.name for use in self.uses()}

    def traits(self):
        return traits_of(self.uses())

    def may_be_unobtainable(self, split):
        """Whether eager's result may be past having, so that a PlannerError is a fair answer."""
        traits = self.traits()
        thaws_late = Trait.THAW | Trait.SECOND_ORDER in traits
        # Once the first of two passes has updated the weights, only autocast or a saved-tensor hook lets eager go on.
        is_twice = bool({"backward_in_order_of_calls", "backward_retained", "backward_in_two_parts"} & self.names())
        updates_early = is_twice and "in_backward" in self.names() and bool(traits & (Trait.ROUGH | Trait.HIDDEN))
        # A norm in chunks has kept no activation, which eager would now multiply by the new weight.
        swaps_norm = {"wide_own_norm", "weights_data_assigned"} <= self.names()
        is_after_chunks = split and (Trait.AFTER_CHUNKS in traits or swaps_norm)
        return Trait.UNOBTAINABLE in traits or thaws_late or updates_early or is_after_chunks


PLACES = [field.name for field in fields(Program) if field.default == () and field.name != "blocks"]


def walk(uses):
    for use in uses:
        yield use
        yield from walk(use.inner)


def traits_of(uses):
    return reduce(or_, (FEATURES[use.name].traits for use in walk(uses)), Trait.NONE)


def has_hole(name):
    return bool(re.search(r"^ *\.\.\.$", FEATURES[name].code, re.MULTILINE))


def without(table, is_left_out):
    return {name: feature for name, feature in table.items() if not is_left_out(name, feature)}


# The loss is outside any module, so it has nowhere to keep a buffer.
STATELESS_ACTIONS = without(ACTIONS, lambda _, feature: feature.init)
FUNCTIONAL_LAYERS = without(LAYERS, lambda _, feature: re.search(r"nn\.(?!Linear|Parameter|Buffer)", feature.init))

# A feature that changes nothing for most layers, with layers that it does change. Chance alone seldom pairs them.
READS_DEFAULT_DTYPE = [Use("mlp", (Use("noise"),)), Use("mlp", (Use("constant_of_default_dtype"),))]
COPIED_SPECIALLY = [Use("lstm"), Use("weight_norm")]
PARTNERS = {
    "default_float64": READS_DEFAULT_DTYPE,
    "default_bfloat16": READS_DEFAULT_DTYPE,
    "default_device_meta": READS_DEFAULT_DTYPE,
    "math_attention": [Use("attention")],
    "no_onednn": [Use("convolution")],
    "deep_copied": COPIED_SPECIALLY,
    "copy_trained_beside": COPIED_SPECIALLY,
}


class Generator:
    def __init__(self, seed):
        self.seed, self.chance = seed, random.Random(seed)
        # Programs with few oddities let the runtime settle and plan. Those with many find how they combine.
        self.oddity = self.chance.choice((0.25, 0.5, 0.5, 1))

    def maybe(self, share):
        return self.chance.random() < share

    def pick(self, table):
        [name] = self.chance.choices(list(table), [feature.weight for feature in table.values()])
        return Use(name, when=self.when(name))

    def when(self, name):
        traits = FEATURES[name].traits
        late_share = 1 if Trait.BRIEF in traits else 0.8 if Trait.REFUSED in traits else 0.1 if name in LAYERS else 0.3
        if Trait.FIXED in traits or not self.maybe(late_share):
            return ""
        brief = ("== 0", "== 1", "== 2", "== 3", "== 3", "% 2")
        return self.chance.choice(
            brief if Trait.BRIEF in traits else (">= 3", ">= 3", ">= 4", ">= 1", "< 2", *brief[3:])
        )

    def some(self, table, tries, share):
        uses = (self.pick(table) for _ in range(tries) if self.maybe(share))
        return tuple({use.name: use for use in uses}.values())

    def wrapped(self, use, table, share):
        for wrapper in self.some(table, 2, share):
            # What the program's own checkpoint holds may run again any number of times.
            if wrapper.name not in CHECKPOINTS or Trait.EFFECT not in traits_of([use]):
                use = replace(wrapper, inner=(use,))
        return use

    def filled(self, use, actions, share):
        return replace(use, inner=self.some(actions, 2, share)) if has_hole(use.name) else use

    def block(self, layers):
        chosen = (self.pick(layers) for _ in range(self.chance.choice((1, 1, 2))))
        filled = (self.filled(use, ACTIONS, 0.8 * self.oddity) for use in chosen)
        return tuple(self.wrapped(use, SETTINGS | WRAPPERS, 0.25 * self.oddity) for use in filled)

    def blocks(self, structure):
        layers = FUNCTIONAL_LAYERS if structure == "functional" else LAYERS
        depth = self.chance.randint(2, 5)
        if structure == "looped" or self.maybe(0.6):
            blocks = [self.block(layers)] * depth
            if structure != "looped" and self.maybe(0.25):
                blocks[self.chance.randrange(depth)] = self.block(layers)
        else:
            blocks = [self.block(layers) for _ in range(depth)]
        # Wide layers take most of the time.
        while len(blocks) > 2 and sum(use.name.startswith("wide") for block in blocks for use in walk(block)) > 2:
            blocks.pop()
        return tuple(blocks)

    def partners(self, uses):
        names = [use.name for use in uses if use.name in PARTNERS]
        return tuple(self.chance.choice(PARTNERS[name]) for name in names if self.maybe(0.6))

    def with_partners(self, program):
        """A partner goes inside a wrapper of layers, and at the end of each block for any other feature."""
        for_all = self.partners(walk((*program.forward, *program.backward, *program.events)))
        changed = {
            block: (*(replace(use, inner=use.inner + self.partners([use])) for use in block), *for_all)
            for block in dict.fromkeys(program.blocks)
        }
        return replace(program, blocks=tuple(changed[block] for block in program.blocks))

    def program(self):
        structure = self.chance.choice(STRUCTURES)
        blocks = self.blocks(structure)
        has_checkpoint = any(use.name in CHECKPOINTS for block in blocks for use in walk(block))
        events = without(EVENTS, lambda _, feature: has_checkpoint and Trait.EFFECT in feature.traits)
        return Program(
            seed=self.seed,
            steps=self.chance.choice((5, 5, 6)),
            structure=structure,
            form=self.chance.choice(list(FORMS)) if self.maybe(0.3) else "tensor",
            classes=self.chance.choice((16, 16, 16, 1088, 1088, 2048)),
            blocks=blocks,
            embedding=self.some(EMBEDDINGS, 1, 0.3),
            on_logits=self.some(STATELESS_ACTIONS, 2, 0.5 * self.oddity),
            loss=(self.filled(self.pick(LOSSES), STATELESS_ACTIONS, 0.6),),
            forward=(self.wrapped(self.pick(FORWARDS), SETTINGS, 0.3 * self.oddity),),
            backward=(self.wrapped(self.pick(BACKWARDS), SETTINGS | AROUND_BACKWARD, 0.15 * self.oddity),),
            update=(self.pick(UPDATES),),
            events=self.some(events, 4, 0.6 * self.oddity),
        )


def generate(seed):
    generator = Generator(seed)
    return generator.with_partners(generator.program())


PAIRED = [name for name, feature in ACTIONS.items() if Trait.REFUSED not in feature.traits]


def pair(seed):
    """Two actions in a row on one wide tensor, which chance seldom draws. The seeds count through every such pair."""
    actions = tuple(Use(PAIRED[at]) for at in divmod(seed % len(PAIRED) ** 2, len(PAIRED)))
    if seed // len(PAIRED) ** 2 % 2 and all(use.name in STATELESS_ACTIONS for use in actions):
        return Program(seed, steps=2, classes=1088, on_logits=actions)
    return Program(seed, steps=2, blocks=((Use("wide_mlp", actions),),))
