"""Tuning a pretrained Hugging Face image model: through LoRA, whole, or only its head."""
