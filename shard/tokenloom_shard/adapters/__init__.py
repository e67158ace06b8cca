"""LoRA adapters: read from PEFT's files, kept on the host, and copied into a few slots on the device as needed."""
