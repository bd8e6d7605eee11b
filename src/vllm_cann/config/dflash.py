"""Checks that a DFlash or DSpark checkpoint can draft for the target model."""

from collections.abc import Iterator
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.transformers_utils.repo_utils import file_or_path_exists

DFLASH_METHODS = "dflash", "dspark"
DFLASH_MODELS = {  # by architecture, the class in models/dflash.py
    "DFlashDraftModel": "DFlashForCausalLM",
    "Qwen3DSparkModel": "DSparkForCausalLM",
    "Qwen3OmniDSparkModel": "DSparkForCausalLM",
}
_MASK_FILE = "mask_embedding.pt"


def problems(options: SpeculativeConfig) -> Iterator[str]:
    draft: Any = options.draft_model_config
    if draft.architecture not in DFLASH_MODELS:
        yield (
            f"model {draft.model} is a {draft.architecture}, which is not supported. Use one of "
            f"the architectures {', '.join(DFLASH_MODELS)}."
        )
        return
    for misfit in _misfits(options):
        yield f"model {draft.model} {misfit}. Use a drafter that was trained for this model."
    if file_or_path_exists(draft.model, _MASK_FILE, draft.revision):
        yield (
            f"model {draft.model} has a pickled {_MASK_FILE}, which is not read. Store the whole "
            "embed_tokens.weight in the checkpoint, with that row in it, and remove the file."
        )


def _misfits(options: Any) -> Iterator[str]:
    # These import the models' interfaces, which in turn need the platform.
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config
    from vllm.v1.worker.gpu.spec_decode.utils import get_parallel_drafting_token_id

    target = options.target_model_config
    draft = options.draft_model_config.hf_config
    layers = target.get_total_num_hidden_layers()
    ids = get_eagle3_aux_layers_from_config(options) or ()
    if not ids or len({*ids}.intersection(range(layers + 1))) != len(ids):
        named = [at - 1 for at in ids]
        yield f"has target_layer_ids {named}, and needs distinct ones below {layers}"
    size = getattr(draft, "target_hidden_size", None) or draft.hidden_size
    if size != target.get_hidden_size():
        yield f"reads hidden states of size {size}, and the model's have {target.get_hidden_size()}"
    if draft.vocab_size < target.get_vocab_size():
        yield f"has a vocab_size of {draft.vocab_size}, and the model {target.get_vocab_size()}"
    nested = getattr(draft, "dflash_config", None) or {}
    if not nested.get("use_aux_hidden_state", getattr(draft, "use_aux_hidden_state", True)):
        yield "turns use_aux_hidden_state off, which is not supported"
    try:
        has_mask = 0 <= get_parallel_drafting_token_id(draft) < draft.vocab_size
    except (TypeError, ValueError):
        has_mask = False
    if not has_mask:
        yield "has no mask_token_id within its vocabulary"
