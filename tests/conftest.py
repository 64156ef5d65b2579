import pytest
import transformers
from hypothesis import HealthCheck, settings
from support.checkpoints import edit_json, random_model
from support.running import service_for, serving
from support.tokenizers import EOS, SECOND_EOS, save_byte_level, save_sentencepiece

from logprobe.service.settings import ModelSettings

transformers.logging.disable_progress_bar()
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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


@pytest.fixture(scope="session")
def service(folder):
    with service_for(folder) as service:
        yield service


def _serving(*models):
    return serving(
        *models, logits_processor_pattern=r"support\.processors\.", server={"reasoning": True}
    )


@pytest.fixture(scope="session")
def client(folder, judge_folder):
    """A policy with a byte-level tokenizer, and a reward model."""
    models = (
        ModelSettings(str(folder), ("policy", "alias")),
        ModelSettings(str(judge_folder), ("judge",)),
    )
    with _serving(*models) as client:
        yield client


@pytest.fixture(scope="session")
def piece_client(save, reference):
    """The same weights with a SentencePiece tokenizer."""
    with _serving(save(reference, save_sentencepiece)) as client:
        yield client


@pytest.fixture(params=["client", "piece_client"])
def either_client(request):
    return request.getfixturevalue(request.param)
