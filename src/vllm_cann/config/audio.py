"""Refuses the requests whose audio a model cannot use."""

from typing import Any

from torch import Tensor
from vllm.exceptions import VLLMValidationError


def refuse_unusable_audio(inputs: Any) -> None:
    """`inputs` is a request's prompt, after vLLM has extracted the features of its audio."""
    if inputs["type"] == "enc_dec":
        inputs = inputs["decoder_prompt"]  # vLLM has moved the audio there
        spans = inputs.get("mm_placeholders", {}).get("audio", ())
        if not any(span.length for span in spans):  # cross-attention would have no keys
            raise VLLMValidationError(
                "This model transcribes audio, and the request has none. Add an audio clip."
            )
    # On a chip, a NaN in a freed cache block would reach the next request that gets the block.
    for item in filter(None, inputs.get("mm_kwargs", {}).get("audio", ())):
        tensors = (field.data for field in item.values() if isinstance(field.data, Tensor))
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise VLLMValidationError(
                "The audio's features are not finite. Send samples that lie between -1 and 1."
            )
