"""What pretrained text and image models share: loading them, and their LoRA adapters."""
