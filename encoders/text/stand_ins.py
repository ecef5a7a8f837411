"""What a pipeline is given in place of a tokenizer or a network, to learn what it does not return and to spare work."""

from typing import Any

import torch


class WatchedTokenizer:
    """Tokenizes for one call of `encode_prompt`, and notes each caption's mask and whether it was truncated.

    Only the tokenizer sees a caption as the pipeline has cleaned it and put it into its template.
    """

    def __init__(self, tokenizer: Any, pads_to_longest: bool) -> None:
        self._tokenizer, self._pads_to_longest = tokenizer, pads_to_longest
        self._last_tokens: Any = None
        self.masks: list[torch.Tensor] = []  # one for each call
        self.truncated: list[bool] = []  # one for each caption

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def tokenize(self, text: str) -> Any:
        """The pipelines look for textual inversions with this. It would warn of a length that they go on to cut."""
        return self._tokenizer.tokenize(text, verbose=False)

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        if options.get("padding") == "longest" and not options.get("truncation") and self._last_tokens is not None:
            # The pipeline asks again without a limit, only to print what was cut off. The summary counts that instead.
            return self._last_tokens
        if self._pads_to_longest:
            options["padding"] = True
        tokens = self._last_tokens = self._tokenizer(text, **options)
        mask = torch.as_tensor(tokens["attention_mask"])
        self.masks.append(mask)
        for one, count in zip([text] if isinstance(text, str) else text, mask.sum(dim=1).tolist()):
            self.truncated.append(count == options.get("max_length") and self._has_more_tokens(one, count, options))
        return tokens

    def _has_more_tokens(self, text: str, count: int, options: dict[str, Any]) -> bool:
        special = options.get("add_special_tokens", True)
        roomy = self._tokenizer(text, max_length=count + 1, truncation=True, add_special_tokens=special)
        return len(roomy["input_ids"]) > count


class NetworkWithoutPadding:
    """Runs a network only up to the end of the longest caption, and gives zeros for the padding after that.

    It is for Sana, which counts its tokens from the end of the padding, so that the tokenizer cannot leave that out.
    """

    def __init__(self, network: Any) -> None:
        self._network, self.dtype = network, network.dtype

    def __call__(self, ids: torch.Tensor, attention_mask: torch.Tensor) -> tuple[torch.Tensor]:
        longest = int(attention_mask.sum(dim=1).max())
        hidden = self._network(ids[:, :longest], attention_mask=attention_mask[:, :longest])[0]
        return (torch.nn.functional.pad(hidden, (0, 0, 0, ids.shape[1] - longest)),)


class LonePipeline:
    """Stands for the pipeline that a lone CLIP or T5 lacks."""

    tokenizer: Any
    text_encoder: Any

    def __init__(self, passes_mask: bool) -> None:
        self._passes_mask = passes_mask

    def encode_prompt(self, prompt: list[str], device: torch.device, max_sequence_length: int) -> Any:
        tokens = self.tokenizer(
            prompt, padding="max_length", max_length=max_sequence_length, truncation=True, return_tensors="pt"
        ).to(device)
        mask = tokens["attention_mask"] if self._passes_mask else None
        return self.text_encoder(tokens["input_ids"], attention_mask=mask).to_tuple()
