"""Steps are values."""

from dataclasses import FrozenInstanceError, fields, replace

import pytest

from atomic.models import plan_for
from atomic.store.gguf import GGUF
from support import families, tiny


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *families.CONFIGS])
def test_a_step_has_just_its_declared_fields_and_cannot_change(family, tiny_file):
    for step in plan_for(GGUF(tiny_file(family)), pack=False).steps:
        names = [field.name for field in fields(step)]
        assert vars(step).keys() <= set(names) <= set(dir(step))  # some have defaults
        assert replace(step).for_binding() == step.for_binding()
        with pytest.raises(FrozenInstanceError):
            setattr(step, names[0], None)
