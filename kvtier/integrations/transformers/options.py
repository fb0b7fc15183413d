"""Which options of `generate` a PrefixCache accepts: only those that are known to leave the prompt's KV alone."""

from typing import Any

import torch
from transformers import GenerationConfig

from kvtier import KVTierError
from kvtier.integrations.transformers.images import IMAGE_INPUTS

_ALLOWED = {
    "when to stop": """max_length max_new_tokens min_length min_new_tokens early_stopping max_time stop_strings
        stopping_criteria tokenizer synced_gpus""",
    "which token comes next": """do_sample num_beams num_beam_groups num_return_sequences temperature top_k top_p min_p
        top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty length_penalty
        no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id
        forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
        sequence_bias guidance_scale negative_prompt_ids negative_prompt_attention_mask watermarking_config
        logits_processor prefix_allowed_tokens_fn bos_token_id eos_token_id decoder_start_token_id""",
    "what is returned": """output_attentions output_hidden_states output_router_logits output_scores output_logits
        return_dict_in_generate logits_to_keep streamer""",
    "how it runs": "prefill_chunk_size compile_config disable_compile transformers_version _from_model_config",
    "only for options that are refused": """num_assistant_tokens num_assistant_tokens_schedule assistant_lookbehind
        assistant_confidence_threshold target_lookbehind max_matching_ngram_size cache_config max_cache_len
        continuous_batching_config""",
    "checked by their values": "generation_config use_cache attention_mask pad_token_id",
    "part of the keys": " ".join(IMAGE_INPUTS),
}
_ALLOWED_NAMES = {name for names in _ALLOWED.values() for name in names.split()}
_CONFIG_FIELDS = list(vars(GenerationConfig()))  # type: ignore[no-untyped-call]
_KNOWN_PROBLEMS = {
    "it replaces the cache": ("cache", "past_key_values", "cache_implementation", "custom_generate"),
    "it changes the prompt": ("token_healing",),
    "assisted decoding answers differently from a filled cache": (
        "assistant_model",
        "assistant_early_exit",
        "prompt_lookup_num_tokens",
        "use_mtp",
    ),
}


def checked_options(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that `generate` will go by, or raise if one could change the KV."""
    options: dict[str, Any] = {}
    # A config's custom entries are left out, since `generate` does not pass them on to the model.
    for config in (model.generation_config, given.get("generation_config")):
        options |= {name: value for name in _CONFIG_FIELDS if (value := getattr(config, name, None)) is not None}
    options |= given
    for name, value in options.items():
        is_off = value is None or (name in _CONFIG_FIELDS and isinstance(value, int | float) and not value)
        if name not in _ALLOWED_NAMES and not is_off:
            raise _refusal(name, value)
    if not (use_cache := options.get("use_cache", True)):  # `generate` takes a None that is passed for False
        raise KVTierError(f"use_cache is {use_cache}, so there is no KV to keep. Pass use_cache=True.")
    return options


def _refusal(name: str, value: Any) -> KVTierError:
    if isinstance(value, torch.Tensor):
        return KVTierError(f"{name} would change the KV without changing the tokens, so it cannot be used.")
    unknown = "it is not known to leave the KV alone. Leave it out, or call the model's own generate"
    problem = next((problem for problem, names in _KNOWN_PROBLEMS.items() if name in names), unknown)
    return KVTierError(f"{name} cannot be used with a PrefixCache: {problem}.")


def unpadded(input_ids: torch.Tensor, options: dict[str, Any]) -> list[torch.Tensor]:
    """Return each prompt's tokens, on the CPU and without its left padding. Raise at any other mask."""
    tokens = input_ids.cpu()
    if (mask := options.get("attention_mask")) is None:
        # Without a mask, `generate` hides every pad token, unless that is an end token too.
        pad, end = _token_ids(options.get("pad_token_id")), _token_ids(options.get("eos_token_id"))
        if torch.isin(tokens, pad).any() and not torch.isin(pad, end).any():
            raise KVTierError(
                "The prompt holds the pad token, which generate would mask as padding, and that changes the KV. "
                "Pass the tokenizer's attention_mask, or one of ones to have it read as any other token."
            )
        return list(tokens)
    if not isinstance(mask, torch.Tensor) or mask.shape != tokens.shape:
        raise KVTierError(f"attention_mask must be a tensor with the shape of input_ids, {list(tokens.shape)}.")
    mask = mask.cpu()
    padding = (mask == 0).sum(1, keepdim=True)
    if not (mask == (torch.arange(mask.shape[1]) >= padding)).all() or not mask[:, -1].all():
        raise KVTierError(
            "attention_mask must be zeros for left padding, and then ones. Any other padding changes the KV. "
            'Use the tokenizer with padding_side="left".'
        )
    return [own[start:] for own, start in zip(tokens, padding[:, 0].tolist(), strict=True)]


def _token_ids(value: Any) -> torch.Tensor:
    return torch.as_tensor([] if value is None else value, dtype=torch.int64, device="cpu")
