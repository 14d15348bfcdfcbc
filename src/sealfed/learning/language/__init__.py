"""Tuning Hugging Face language models through PEFT adapters."""
