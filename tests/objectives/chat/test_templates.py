"""Real templates beside transformers. `python -m benchmarks.templates` writes the same as a table."""

import pytest

import seqio_vocabs as sv
from tests import samples
from tests.objectives.chat import sweep
from tests.objectives.chat.conversations import CASES

pytestmark = [pytest.mark.transformers, pytest.mark.xdist_group("templates")]


@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_ids_and_masks(family):
    names = [name for name in samples.chat_templates() if sweep.family_of(name) == family]
    found = {(name, case): sweep.judge(name, case) for name in names for case in CASES}
    wrong = {key: x for key, x in found.items() if x[0] not in (sweep.RIGHT, sweep.NOT_RENDERED, sweep.LOSES_A_TURN)}
    assert not wrong
    assert all(found[name, "one turn"][0] == sweep.RIGHT for name in names) and names


@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_generation_prompts_and_stops(family):
    tokenizer = sweep.tokenizers_of(family)[1]
    for name in (name for name in samples.chat_templates() if sweep.family_of(name) == family):
        assert not list(sweep.prompt_faults(name)), name
        if family != "llava":  # Its template ends a turn in text that is no token.
            stop = sv.Prompts(template=samples.chat_templates()[name]).stop_id(tokenizer)
            assert tokenizer.id_to_token(stop) in sweep.FAMILIES[family][1:], name
