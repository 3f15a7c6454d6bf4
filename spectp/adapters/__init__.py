"""What the adapters for transformers, accelerate and Lightning share. It imports none of them."""
