"""The real models that tests serve."""

from functools import cache

from huggingface_hub import HfApi, constants

SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WHISPER = "openai/whisper-tiny"
REAL_MODELS = SMOLLM, SMOLVLM, EMBEDDER, RERANKER, GRANITE, WHISPER


@cache
def downloaded(model):
    """File by file: vLLM finds no weights through a mirror that cannot list a commit's files."""
    if not constants.HF_HUB_OFFLINE:
        hub = HfApi()
        commit = hub.resolve_revision(model).resolved
        for name in hub.list_repo_files(model):
            if name.endswith((".safetensors", ".json", ".txt", ".jinja")):
                hub.hf_hub_download(model, name, revision=commit)
    return model
