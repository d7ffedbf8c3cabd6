"""A LoRA fine-tune of a small language model, trained with Flower and PEFT."""
