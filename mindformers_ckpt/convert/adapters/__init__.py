"""LoRA and the other adapters of PEFT: choosing among them, merging them, and reading their folders."""
