import copy

import peft
import pytest
import torch
from support.checkpoints import random_model
from support.running import serving


@pytest.fixture(scope="session")
def newer():
    return random_model(seed=7)


@pytest.fixture(scope="session")
def newer_folder(save, newer):
    return save(newer)


@pytest.fixture
def server(folder):
    """A server of the test's own, which it may change."""
    with serving(folder, num_speculative_tokens=0) as client:
        yield client


@pytest.fixture(scope="session")
def adapt(tmp_path_factory):
    def adapted(base, seed=0, **settings):
        torch.manual_seed(seed)
        settings = {
            "r": 5,
            "lora_alpha": 7,
            "target_modules": "all-linear",
            "init_lora_weights": False,
        } | settings
        model, folder = (
            peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings)),
            tmp_path_factory.mktemp("lora"),
        )
        model.save_pretrained(folder)
        return model.eval(), folder

    return adapted
