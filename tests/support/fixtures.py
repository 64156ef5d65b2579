"""The fixtures that need no server."""

import pytest

from support.checkpoints import edit_json, random_model
from support.tokenizers import EOS, SECOND_EOS, save_byte_level


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Saves a model with a tokenizer, and gives the folder."""

    def save_model(model, tokenizer=save_byte_level, **options):
        folder = tmp_path_factory.mktemp("model")
        model.save_pretrained(folder, **options)
        tokenizer(folder)
        return folder

    return save_model


@pytest.fixture(scope="session")
def reference():
    return random_model()


@pytest.fixture(scope="session")
def folder(save, reference):
    folder = save(reference)
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, SECOND_EOS])
    return folder


@pytest.fixture(scope="session")
def judge():
    return random_model(head="ForSequenceClassification", seed=1, num_labels=1)


@pytest.fixture(scope="session")
def judge_folder(save, judge):
    return save(judge)
