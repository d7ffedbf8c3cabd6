"""Define the model and its training, with no dependency on the ledger. Only the adapters are federated."""

from collections.abc import Mapping

import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer


class AdaptedModel:
    """The frozen pretrained model `name`, with trainable low-rank adapters on its attention projections."""

    def __init__(self, name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._tokenizer.pad_token = self._tokenizer.eos_token
        config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, fan_in_fan_out=True)
        self._model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)

    def get_adapters(self) -> dict[str, torch.Tensor]:
        """Return the adapters' tensors."""
        return get_peft_model_state_dict(self._model, save_embedding_layers=False)

    def set_adapters(self, adapters: Mapping[str, object]) -> None:
        """Load `adapters`, a mapping from name to array or tensor."""
        tensors = {name: torch.tensor(np.asarray(tensor)) for name, tensor in adapters.items()}
        set_peft_model_state_dict(self._model, tensors)

    def train(self, texts: list[str], step_count: int, learning_rate: float) -> float:
        """Take `step_count` steps on all of `texts`, and return the mean loss of the steps."""
        self._model.train()
        optimizer = torch.optim.AdamW([p for p in self._model.parameters() if p.requires_grad], learning_rate)
        total_loss = 0.0
        for _ in range(step_count):
            optimizer.zero_grad()
            loss = self._compute_loss(texts)
            loss.backward()
            optimizer.step()
            total_loss += loss.item()
        return total_loss / step_count

    @torch.no_grad()
    def evaluate(self, adapters: Mapping[str, object], texts: list[str]) -> float:
        """Load `adapters`, and return the mean cross-entropy per token of `texts`."""
        self.set_adapters(adapters)
        self._model.eval()
        return self._compute_loss(texts).item()

    def _compute_loss(self, texts: list[str]) -> torch.Tensor:
        batch = self._tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return self._model(**batch, labels=labels).loss
