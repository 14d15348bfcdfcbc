"""The public model, run only as far as the inputs of its first two adapted blocks."""

from contextlib import suppress
from typing import Any

import torch

from sealfed.learning.language.calibration import block_of
from sealfed.learning.language.trainer import LoraTrainer

_TOKENS_AT_ONCE = 4096


class _Reached(Exception):
    pass


class Probe:
    """`first` and `second` name the layers that share the earliest adapted input of each block."""

    def __init__(self, trainer: LoraTrainer) -> None:
        self._trainer, self._layers = trainer, trainer.adapter.layers
        self.vocabulary = min(
            len(trainer.base.tokenizer), trainer.network.get_input_embeddings().num_embeddings
        )
        self.length = trainer.base.max_length
        trainer.network.eval()
        seen: dict[str, torch.Tensor] = {}
        hooks = [
            layer.register_forward_pre_hook(
                lambda _, given, name=name: seen.update({name: given[0]})
            )
            for name, layer in self._layers.items()
        ]
        self._run(torch.tensor([[5, 6]]), None)
        for hook in hooks:
            hook.remove()
        groups: dict[str, list[str]] = {}
        for name in seen:
            group = groups.setdefault(block_of(name), [])
            if not group or torch.equal(seen[name], seen[group[0]]):
                group.append(name)
        self.first, self.second = [*groups.values(), []][:2]
        token = torch.tensor([5])
        self.has_positions = not torch.allclose(self.embedded(token, 0), self.embedded(token, 1))

    def embedded(self, tokens: torch.Tensor, position: int | torch.Tensor) -> torch.Tensor:
        """The first block's input for each token alone."""
        positions = torch.as_tensor(position).expand(len(tokens))
        runs = zip(tokens.split(_TOKENS_AT_ONCE), positions.split(_TOKENS_AT_ONCE), strict=True)
        return torch.cat([self._input(self.first[0], t[:, None], p[:, None]) for t, p in runs])

    def in_context(self, sequences: torch.Tensor) -> torch.Tensor:
        """The second block's input for the last token of each."""
        runs = sequences.split(max(1, _TOKENS_AT_ONCE // sequences.shape[1]))
        return torch.cat([self._input(self.second[0], run, None) for run in runs])

    def _input(
        self, layer: str, tokens: torch.Tensor, positions: torch.Tensor | None
    ) -> torch.Tensor:
        found: list[torch.Tensor] = []

        def stop(module: Any, given: Any) -> None:
            found.append(given[0].reshape(*tokens.shape, -1)[:, -1].float().cpu())
            raise _Reached

        with self._layers[layer].register_forward_pre_hook(stop), suppress(_Reached):
            self._run(tokens, positions)
        return found[0]

    @torch.no_grad()
    def _run(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> None:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        inputs |= {} if positions is None else {"position_ids": positions}
        with self._trainer.precision():
            self._trainer.network.base_model(
                **{k: t.to(self._trainer.device) for k, t in inputs.items()}
            )
