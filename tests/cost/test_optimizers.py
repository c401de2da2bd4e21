import pytest

from planner.cost.optimizers import Optimizer, optimizer_bytes, optimizer_named
from planner.support.errors import InputError

TRAINED = [((64, 128), 32768), ((64,), 256)]


@pytest.mark.parametrize(
    ("name", "implementation", "expected"),
    [
        ("sgd", "foreach", (0, 0)),
        ("momentum", "foreach", (33024, 0)),
        ("adamw", "foreach", (66048, 33024)),
        ("adamw", "fused", (66048, 0)),
        ("adam", "single", (66048, 65536)),
        ("adamw8bit", "foreach", (2 * (8192 + 128) + 512, 0)),
        ("adafactor", "foreach", (4 * (64 + 128) + 256, 33024)),
    ],
)
def test_state_and_temporaries(name, implementation, expected):
    assert optimizer_bytes(name, TRAINED, implementation) == expected


def test_weight_decay_copies_the_gradients_for_sgd():
    assert optimizer_bytes("sgd", TRAINED, "foreach", weight_decay=True) == (0, 33024)


def test_names_of_the_trainer_are_known():
    assert optimizer_named("adamw_torch_fused") == Optimizer("adamw", "fused")
    assert optimizer_named("adamw_bnb_8bit").name == "adamw8bit"


@pytest.mark.parametrize(
    ("name", "embedding_bytes"),
    [("adamw-8bit", 16640), ("AdamW8bit", 16640), ("adamw_8bit", 65536), ("paged-adamw-8bit", 65536)],
)
def test_only_the_trainer_spares_embeddings_from_8_bits(name, embedding_bytes):
    sizes = [sum(optimizer_named(name).state_sizes(*TRAINED[0], is_embedding)) for is_embedding in (False, True)]
    assert sizes == [16640, embedding_bytes]


def test_an_optimizer_that_is_not_modelled_never_passes_for_a_like_name():
    with pytest.raises(InputError, match='"galore_adamw_8bit" is not modelled'):
        optimizer_named("galore_adamw_8bit")


def test_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match='Did you mean "adafactor"'):
        optimizer_bytes("adafacter", TRAINED, "foreach")
