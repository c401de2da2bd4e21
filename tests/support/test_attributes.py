import pytest

from planner.support.attributes import attribute_replaced


class Base:
    @staticmethod
    def answer():
        return 1


class Derived(Base):
    pass


class Slotted:
    __slots__ = ("answer",)

    def __init__(self):
        self.answer = Base.answer


@pytest.mark.parametrize("owner", [Base, Derived, Derived(), Slotted()])
def test_the_owner_is_left_as_it_was_even_after_an_error(owner):
    before = dict(getattr(owner, "__dict__", {}))
    with pytest.raises(KeyError), attribute_replaced(owner, "answer", lambda: 2):
        assert owner.answer() == 2
        raise KeyError
    assert owner.answer() == 1
    assert dict(getattr(owner, "__dict__", {})) == before


def test_an_attribute_that_does_not_exist_is_an_error():
    with pytest.raises(AttributeError, match="anwser"), attribute_replaced(Base, "anwser", None):
        pass
