"""Error messages for requests whose sampling parameters forbid every token."""

from collections.abc import Collection

from vllm.sampling_params import SamplingParams

_MASKED = "the server's --masked-token-ids"
_FLOAT32_MAX = 3.4e38
_LARGEST_HARMLESS_PENALTY = 1e30  # a larger one may take a negative logit to minus infinity


def first_token_problem(params: SamplingParams, masked: Collection[int] = ()) -> str | None:
    """Why the request can have no first token, if its parameters alone show that."""
    if not params.allowed_token_ids:
        return None
    left = set(params.allowed_token_ids)
    forbidden = {
        field: tokens
        for field, tokens in _forbidden_at_first(params, masked).items()
        if not left.isdisjoint(tokens)
    }
    if left.difference(*forbidden.values()):
        return None
    return _no_token_left(["allowed_token_ids", *forbidden])


def no_token_problem(params: SamplingParams, masked: Collection[int]) -> str | None:
    """The error for a step in which every token was forbidden.

    None if the request forbids no tokens.
    """
    is_used = {
        "allowed_token_ids": params.allowed_token_ids,
        "structured_outputs (or response_format, or tool_choice)": params.structured_outputs,
        "bad_words": params.bad_words_token_ids,
        "logit_bias": _forbidden_by_bias(params),
        "repetition_penalty": params.repetition_penalty > _LARGEST_HARMLESS_PENALTY,
        "min_tokens": _forbidden_stops(params),
        _MASKED: masked,
    }
    fields = [field for field, value in is_used.items() if value]
    return _no_token_left(fields) if fields else None


def overflow_problem(params: SamplingParams) -> str:
    """The error for a step in which the request's parameters made a finite logit infinite or
    NaN."""
    is_used = {
        "logit_bias": params.logit_bias,
        "repetition_penalty": params.repetition_penalty != 1,
    }
    fields = [field for field, value in is_used.items() if value] or ["temperature"]
    return f"{' or '.join(fields)} makes the logits overflow float32. Use a less extreme value."


def _forbidden_at_first(
    params: SamplingParams, masked: Collection[int]
) -> dict[str, Collection[int]]:
    words = params.bad_words_token_ids or ()
    return {
        "bad_words": [word[0] for word in words if len(word) == 1],
        "logit_bias": _forbidden_by_bias(params),
        "min_tokens": _forbidden_stops(params),
        _MASKED: masked,
    }


def _forbidden_by_bias(params: SamplingParams) -> list[int]:
    return [token for token, bias in (params.logit_bias or {}).items() if bias < -_FLOAT32_MAX]


def _forbidden_stops(params: SamplingParams) -> Collection[int]:
    """The stop tokens that `min_tokens` forbids.

    With a grammar there are none, since vLLM then drops `min_tokens` if no token would be left.
    """
    is_binding = params.min_tokens > 0 and params.structured_outputs is None
    return params.all_stop_token_ids if is_binding else ()


def _no_token_left(fields: list[str]) -> str:
    return (
        f"No token is left to generate under {' and '.join(fields)}. Relax these constraints, so "
        "that at least one token is allowed."
    )
