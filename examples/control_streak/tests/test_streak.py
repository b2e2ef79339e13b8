from bee_core import Engine
from bee_core.testing.tiny_models import write_tiny_model


def test_drafts_deepen_while_they_are_accepted(tmp_path):
    model = write_tiny_model(tmp_path / "tiny.gguf")
    request = {"max_tokens": 26, "temperature": 0}
    with Engine.load(model) as engine:
        plain = engine.generate("Hello", **request)
    # A model that drafts for itself is always right.
    options = {"spec_draft_model": model, "spec_dm_controller": "streak", "streak_growth": 2}
    with Engine.load(model, **options) as engine:
        drafted = engine.generate("Hello", **request)

    assert drafted.tokens == plain.tokens
    # After the prompt's token, drafts of 2, 4, 6 and 8 give 24 tokens, and one more step the last.
    assert drafted.timings["draft_n_accepted"] == 20
    assert drafted.timings["verify_steps"] == 5
