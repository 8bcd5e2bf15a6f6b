"""`--model`: a timm model, a Hugging Face language model or the user's own, trained from fresh weights."""
